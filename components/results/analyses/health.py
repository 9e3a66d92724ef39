"""How much the rewards teach, and signs that training is going wrong."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlscale.components.results.analyses.section import Cell, Line, Plot, Section, Table, lacking
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.health import (
    FEWEST_STEPS,
    Change,
    Signal,
    change_of,
    changes_in,
    health_warnings,
    mean_over_steps,
)

MEASURES = {
    "reward_bits": "Bits of reward an episode",
    "bits_per_million_tokens": "Bits a million tokens",
    "silent_groups": "Groups that teach nothing",
    "entropy": "Entropy (nats a token)",
    "length": "Length (tokens)",
    "truncated": "Cut off",
    "sampler_gap": "Sampler drift (nats a token)",
}
_LABELS = MEASURES | {"kl": "KL from the reference"}
_PLOTTED = ("reward_bits", "silent_groups", "entropy", "truncated")
_LARGE_DRIFT = 0.05
_UNHEALTHY = "No, there are signs of trouble."


def health(
    runs: Sequence[Sequence[Mapping[str, float]]], setbacks: Sequence[str] = (), *, is_corrected: bool = False
) -> Section:
    """Look for trouble in each seed's metrics at each step, beside any setbacks. The intervals are over steps."""
    steps = min(map(len, runs))
    series = {
        name: np.array([[step.get(name, 0.0) for step in run[:steps]] for run in runs]).mean(axis=0)
        for name in MEASURES
    }
    changes = {name: change_of(values) for name, values in series.items()}
    late = {name: change.late for name, change in changes.items()}
    # The mean of the seeds would hide the trouble of one.
    warnings = [*setbacks, *max((_trouble_in(run, is_corrected) for run in runs), key=len)]
    lines = [_line(name, np.arange(1.0, steps + 1), series[name]) for name in _PLOTTED]
    return _section(
        changes,
        lines,
        warnings,
        steps,
        f"In the last quarter of the run, {late['silent_groups'].score:.0%} of prompts taught nothing, since all their "
        f"samples got the same reward. A reward carried at most {late['reward_bits']} bits to learn from, "
        f"which is {late['bits_per_million_tokens'].score:,.0f} bits for each million tokens.",
    )


def _trouble_in(run: Sequence[Mapping[str, float]], is_corrected: bool) -> list[str]:
    changes = {name: change_of(np.array([step.get(name, 0.0) for step in run])) for name in MEASURES}
    # A study has its samples and a strict verifier to judge short answers by.
    warnings = health_warnings(changes, judge_length=False)
    if not is_corrected and (gap := changes["sampler_gap"].late).low > _LARGE_DRIFT:
        warnings.append(f"The sampler differs from the trainer by {gap.score:.3f} nats a token. Set importance_cap.")
    return warnings


def health_in_logs(seeds: Sequence[Mapping[str, Signal]], setbacks: Sequence[str] = ()) -> Section:
    """Look for trouble in what another trainer logged of each seed. The figures are the first seed's."""
    if not (signals := next(filter(None, seeds), None)):
        if setbacks:
            return Section(answer=_UNHEALTHY, verdict="no", warnings=list(setbacks))
        return lacking("The trainer left no entropy, KL or lengths. Have it write metrics.jsonl in its folder.")
    changes = {name: change_of(each.values) for name, each in signals.items()}
    lines = [_line(name, each.compute, each.values) for name, each in signals.items() if name != "length"]
    basis = f"This rests on the trainer's own log of {', '.join(each.column for each in signals.values())}."
    steps = max(len(each.values) for each in signals.values())
    warnings = [warning for each in seeds for warning in health_warnings(changes_in(each))]
    return _section(changes, lines, [*setbacks, *warnings], steps, basis)


def _line(name: str, steps: Floats, values: Floats) -> Line:
    edges = np.unique(np.geomspace(1, len(values) + 1, 14).round().astype(int))[1:-1] - 1
    x = [float(part.mean()) for part in np.split(steps, edges)]
    return Line(name=_LABELS[name], x=x, y=[mean_over_steps(part) for part in np.split(values, edges)])


def _section(changes: Mapping[str, Change], lines: list[Line], warnings: list[str], steps: int, rest: str) -> Section:
    rows: list[list[Cell]] = [
        [_LABELS[name], each.early.score, each.late.score, each.late.low, each.late.high]
        for name, each in changes.items()
    ]
    section = Section(
        answer=rest,
        figures={name: change.late for name, change in changes.items()},
        plot=Plot(x_label="Step", y_label="Value", lines=lines) if lines else None,
        tables=[Table(name="Training", headings=["", "At first", "Last quarter", "Low", "High"], rows=rows)],
        warnings=warnings,
    )
    if warnings:
        return section.concluding("no", _UNHEALTHY)
    if steps < FEWEST_STEPS:
        return section.concluding("cannot tell", "Cannot tell, since the run has too few steps.")
    return section.concluding("yes", "Yes, there is no sign of trouble.")
