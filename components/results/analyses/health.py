"""How much the rewards teach, and signs that training is going wrong."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from rlscale.components.results.analyses.section import Cell, Line, Plot, Section, Table
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats

MEASURES = {
    "reward_bits": "Bits of reward an episode",
    "bits_per_million_tokens": "Bits a million tokens",
    "silent_groups": "Groups that teach nothing",
    "entropy": "Entropy (nats a token)",
    "length": "Length (tokens)",
    "truncated": "Cut off",
    "sampler_gap": "Sampler drift (nats a token)",
}
_PLOTTED = ("reward_bits", "silent_groups", "entropy", "truncated")
_FEWEST_STEPS = 8


def _mean(values: Floats) -> Estimate:
    mean = float(values.mean())
    margin = (
        float(stdtrit(len(values) - 1, TAILS[1]) * values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0
    )
    return Estimate(score=mean, low=max(0.0, mean - margin), high=mean + margin)


def health(runs: Sequence[Sequence[Mapping[str, float]]], *, on_policy: bool) -> Section:
    """Look for trouble in each seed's metrics at each step. The intervals are over steps."""
    steps = min(map(len, runs))
    series = {
        name: np.array([[step.get(name, 0.0) for step in run[:steps]] for run in runs]).mean(axis=0)
        for name in MEASURES
    }
    early = {name: _mean(values[: max(2, steps // 16)]) for name, values in series.items()}
    late = {name: _mean(values[-max(2, steps // 4) :]) for name, values in series.items()}
    silent, entropy, truncated, gap = (late[name] for name in ("silent_groups", "entropy", "truncated", "sampler_gap"))
    warnings = []
    if silent.low > 0.8:
        advice = "Use problems that suit the model, or refill groups."
        warnings.append(f"{silent.score:.0%} of groups have equal rewards and teach nothing. {advice}")
    if entropy.high < 0.1 * early["entropy"].low:
        fall = f"to {entropy.score:.3f} from {early['entropy'].score:.3f}"
        warnings.append(f"Entropy has collapsed {fall}, so little is still explored.")
    if truncated.low > 0.1:
        warnings.append(f"{truncated.score:.0%} of samples are cut off. ScaleRL saw runs destabilise from 10%.")
    if on_policy and gap.low > 0.05:
        warnings.append(f"The sampler differs from the trainer by {gap.score:.3f} nats a token. Set importance_cap.")
    edges = np.unique(np.geomspace(1, steps + 1, 14).round().astype(int)) - 1
    lines = [
        Line(
            name=MEASURES[name],
            x=((edges[:-1] + edges[1:] + 1) / 2).tolist(),
            y=[_mean(part) for part in np.split(series[name], edges[1:-1])],
        )
        for name in _PLOTTED
    ]
    rows: list[list[Cell]] = [
        [label, early[name].score, late[name].score, late[name].low, late[name].high]
        for name, label in MEASURES.items()
    ]
    too_few = steps < _FEWEST_STEPS and not warnings
    opening = "Cannot tell from so few steps." if too_few else "There are warnings." if warnings else "No warning."
    return Section(
        answer=f"{opening} In the last quarter of the run an episode's reward carried at most {late['reward_bits']} "
        f"bits, or {late['bits_per_million_tokens'].score:,.0f} a million tokens, and {silent.score:.0%} "
        f"of groups taught nothing.",
        verdict="cannot tell" if too_few else "yes" if warnings else "no",
        figures=late,
        plot=Plot(x_label="Step", y_label="Value", lines=lines),
        tables=[Table(name="Training", headings=["", "At first", "Last quarter", "Low", "High"], rows=rows)],
        warnings=warnings,
    )
