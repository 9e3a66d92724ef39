"""What many samples of each problem show: whether voting helps, and whether RL gave new ability or only sharpened.

The second follows Yue et al. 2025, arXiv 2504.13837.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from rlscale.components.core.units import compact
from rlscale.components.results.analyses.section import (
    Cell,
    Line,
    Plot,
    Section,
    Table,
    estimate,
    exact,
    line,
    resample,
    signed,
    surely_positive,
    table_of,
    verdict_on,
)
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.scores import pass_at_k

_SHUFFLES = 8
_CONSTANT_SHARE = 0.2
_MOST_CONSTANT_ANSWERS = 5
_LUCK = 0.01
_NEGLIGIBLE = 0.03
_MOSTLY_GUESSED = 0.5
_KINDS = ("both", "base_only", "rl_only", "unclear", "neither")


@dataclass(frozen=True)
class ConstantAnswer:
    """An answer that a model gives whatever the question."""

    answer: str
    share: float
    """Of the samples of the problems where it is wrong."""
    happens_to_be_right: NDArray[np.bool_]
    """[problem]"""


@dataclass(frozen=True)
class Samples:
    stages: list[str]
    n: int
    correct: Floats
    """[seed, stage, problem]"""
    votes: Floats | None = None
    """[seed, stage, k, problem], for each of `ks`. None if the verifier names no answers to vote on."""
    constant_answer: ConstantAnswer | None = None
    """The last stage's, if it has one."""
    flops: Sequence[float] = ()
    """[stage]: the RL compute."""
    tokens: Sequence[float] = ()
    """[stage]: the mean length of a sample."""

    @property
    def ks(self) -> list[int]:
        return ks_up_to(self.n)

    def passes(self) -> Floats:
        """Return pass@k as [seed, stage, k, problem]."""
        return np.stack([pass_at_k(self.n, self.correct, k) for k in self.ks], axis=2)


def ks_up_to(n: int) -> list[int]:
    return sorted({n, *(2**power for power in range(n.bit_length()))})


def constant_answer(seeds: Sequence[tuple[list[str | None], list[bool]]], n: int) -> ConstantAnswer | None:
    """Find the answers that seeds fall back on, from each seed's answers and verdicts, n for each problem in turn."""
    found = []
    for answers, right in seeds:
        wrong = Counter(answer for answer, is_right in zip(answers, right, strict=True) if answer and not is_right)
        for favourite, _ in wrong.most_common(_MOST_CONSTANT_ANSWERS):
            given = np.array([answer == favourite for answer in answers]).reshape(-1, n)
            is_right = (given & np.reshape(right, given.shape)).any(axis=1)
            # A model that repeats one mistake on one problem has no constant answer.
            if given[~is_right].any(axis=1).sum() > 2 and (share := given[~is_right].mean()) >= _CONSTANT_SHARE:
                found.append(ConstantAnswer(favourite, float(share), is_right))
    if not found:
        return None
    by_any = np.logical_or.reduce([each.happens_to_be_right for each in found])
    return replace(max(found, key=lambda each: each.share), happens_to_be_right=by_any)


def majority_votes(answers: Sequence[str | None], correct: Sequence[bool], ks: Sequence[int]) -> Floats:
    """Estimate, for one problem and each k, the chance that the commonest of k answers is right. Ties are split."""
    # The right answer counts as one, however it is written.
    numbers: dict[str | None, int] = {}
    ballots: NDArray[np.intp] = np.array(
        [
            0 if right else -1 if answer is None else numbers.setdefault(answer, len(numbers) + 1)
            for answer, right in zip(answers, correct, strict=True)
        ]
    )
    shuffled = np.random.default_rng(0).permuted(np.tile(ballots, (_SHUFFLES, 1)), axis=1)
    cast = shuffled[..., None] == np.arange(len(numbers) + 1)
    chances = []
    for k in ks:
        tallies = cast[:, : len(ballots) // k * k].reshape(-1, k, cast.shape[-1]).sum(axis=1)
        winners = (tallies == tallies.max(axis=1, keepdims=True)) & (tallies > 0)
        chances.append(np.mean(winners[:, 0] / np.maximum(winners.sum(axis=1), 1)))
    return np.array(chances)


def sampling(samples: Samples) -> Section:
    passes = resample(samples.passes())
    by_pass = [
        line(f"{stage}, pass@k", samples.ks, each, dashed=True)
        for stage, each in zip(samples.stages, passes, strict=True)
    ]
    oracle = f"If a verifier picks the best of {samples.n} samples, the score is {by_pass[-1].y[-1]}."
    if samples.votes is None:
        plot = Plot(x_label="Samples", y_label="Score", lines=by_pass, ordered=True)
        section = Section(answer=oracle, plot=plot, tables=[table_of("Score by samples", plot)])
        return section.concluding("cannot tell", "Cannot tell for a vote, since this verifier names no answers.")
    votes = resample(samples.votes)
    by_vote = [line(f"{stage}, vote", samples.ks, each) for stage, each in zip(samples.stages, votes, strict=True)]
    everything = Plot(x_label="Samples", y_label="Score", lines=by_vote + by_pass)
    gains = votes[:, -1] - votes[:, 0]
    base, trained = estimate(gains[0]), estimate(gains[-1])
    return Section(
        answer=f"A majority vote of {samples.n} samples changes the trained model's score by {signed(trained)}, "
        f"and the base model's by {signed(base)}. {oracle}",
        figures={"vote_gain": trained, "base_vote_gain": base, "pass_at_n": by_pass[-1].y[-1]},
        plot=everything.model_copy(update={"lines": [by_vote[0], by_vote[-1], by_pass[0], by_pass[-1]]}),
        tables=[table_of("Score by samples", everything)],
    ).concluding(verdict_on(gains[-1]))


def vote_against_rl(samples: Samples, query_flops: Callable[[float, int], float]) -> str:
    """Say whether the base model's vote does as well as one sample after RL, and what a query then costs."""
    assert samples.votes is not None
    votes, trained = resample(samples.votes[:, 0]), resample(samples.correct[:, -1] / samples.n)
    if not len(enough := np.flatnonzero(votes[:, 0] >= trained[0])):
        behind = estimate(votes[-1] - trained)
        return f"With no RL, a vote of {samples.n} samples differs from one of the trained model's by {signed(behind)}."
    k, lead = samples.ks[enough[0]], estimate(votes[enough[0]] - trained)
    multiple = query_flops(samples.tokens[0], k) / query_flops(samples.tokens[-1], 1)
    return (
        f"With no RL, {f'a vote of {k} samples' if k > 1 else 'one sample'} scores as well as one of the trained "
        f"model's, a difference of {signed(lead)}, for {compact(multiple)} times the FLOPs a query."
    )


def narrowing(samples: Samples) -> str | None:
    """Say so if RL has surely raised pass@1 and surely lowered pass@k."""
    passes = resample(samples.passes())
    if _crossover(samples.ks, passes[-1] - passes[0]) is None:
        return None
    (base, *_, base_at_n), (trained, *_, trained_at_n) = passes[0, :, 0], passes[-1, :, 0]
    return (
        f"While pass@1 rose from {base:.3f} to {trained:.3f}, pass@{samples.n} fell from {base_at_n:.3f} to "
        f"{trained_at_n:.3f}: given {samples.n} tries, the base model solves more."
    )


def coverage(base: Floats, trained: Floats, n: int, chance: float) -> Floats:
    """Sort problems by which model solves them, from their counts of correct samples. Returns [kind, ...].

    A model solves a problem if it beats guessing, and solves it alone only if luck cannot explain the gap.
    """
    solved = [(counts > 0) & (bdtrc(counts - 1, n, chance) < _LUCK) for counts in (base, trained)]
    # With equal rates, each correct sample is as likely to be the one model's as the other's.
    beyond_luck = bdtrc(np.maximum(base, trained) - 1, (base + trained).astype(int), 0.5) < _LUCK
    one = solved[0] != solved[1]
    kinds = [solved[0] & solved[1], one & beyond_luck & solved[0], one & beyond_luck & solved[1], one & ~beyond_luck]
    return np.array([*kinds, ~(solved[0] | solved[1])], dtype=float)


def ability(samples: Samples, chance: float) -> Section:
    n, ks, passes = samples.n, samples.ks, resample(samples.passes())
    lines = [line(stage, ks, each) for stage, each in zip(samples.stages, passes, strict=True)]
    guessing = [1 - (1 - chance) ** k for k in ks]
    if chance:
        lines.append(Line(name="Guessing", x=list(ks), y=[exact(each) for each in guessing], dashed=True))
    plot = Plot(x_label="k", y_label="pass@k", lines=lines, ordered=True)
    kinds = resample(np.moveaxis(coverage(samples.correct[:, :1], samples.correct[:, 1:], n, chance), 0, 2))
    lead = passes[1:] - passes[0]
    crossovers = [_crossover(ks, each) for each in lead]
    rows: list[list[Cell]] = [
        [stage, *shares[:, 0], each[-1, 0], crossover]
        for stage, shares, each, crossover in zip(samples.stages[1:], kinds, lead, crossovers, strict=True)
    ]
    headings = ["", "Both", "Base only", "RL only", "One, within luck", "Neither", f"Lead at k = {n}", "Crossover k"]
    figures = {name: estimate(each.clip(0, 1)) for name, each in zip(_KINDS, kinds[-1], strict=True)}
    figures |= {"lead_at_1": estimate(lead[-1, 0]), "lead_at_n": estimate(lead[-1, -1])}
    details = (
        f"With one try at each problem, the trained model leads by {signed(figures['lead_at_1'])}, and with {n} tries "
        f"by {signed(figures['lead_at_n'])}."
    )
    if crossover := crossovers[-1]:
        figures["crossover"] = exact(crossover)
        details += f" From {crossover} tries on, the base model is ahead."
    details += (
        f" Beyond {'luck and guessing' if chance else 'luck'}, both solve {figures['both'].score:.0%} of the problems, "
        f"only the trained model solves {figures['rl_only'].score:.0%}, "
        f"only the base model {figures['base_only'].score:.0%}, and neither {figures['neither'].score:.0%}."
    )
    tables = [Table(name="Problems solved", headings=headings, rows=rows), table_of("pass@k", plot)]
    section, habit = Section(answer=details, figures=figures, plot=plot, tables=tables), samples.constant_answer
    if guessing[-1] > _MOSTLY_GUESSED:
        opening = f"Cannot tell from pass@k, since guessing alone reaches {guessing[-1]:.2f} at k = {n}."
        return section.concluding("cannot tell", opening)
    if habit and lead[-1, 0, 0] > 0 and not _leads_elsewhere(samples, habit, ks=[0, -1]):
        opening = (
            f"No new ability: the model has learned to answer {habit.answer[:40]!r}, which it gives in "
            f"{habit.share:.0%} of its samples even where that is wrong. No gain is seen on the other problems."
        )
        return section.concluding("no", opening)
    if surely_positive(lead[-1, -1]) and (not habit or _leads_elsewhere(samples, habit, ks=[-1])):
        return section.concluding("yes", f"New ability, as far as {n} samples can show.")
    if surely_positive(lead[-1, 0]) and figures["lead_at_n"].high < _NEGLIGIBLE:
        return section.concluding("no", "Sharpening: RL made answers likelier that the base model could already find.")
    return section.concluding("cannot tell")


def _leads_elsewhere(samples: Samples, habit: ConstantAnswer, ks: list[int]) -> bool:
    """Say whether RL surely leads at any of these positions of k, on the problems that its constant answer misses."""
    passes = resample(samples.passes()[..., ~habit.happens_to_be_right])
    return any(surely_positive(passes[-1, k] - passes[0, k]) for k in ks)


def _crossover(ks: list[int], lead: Floats) -> int | None:
    """Find the k from which RL is behind, if it surely led at first and surely trails at the end."""
    if surely_positive(lead[0]) and surely_positive(-lead[-1]):
        return ks[int(np.flatnonzero(lead[:, 0] >= 0)[-1]) + 1]
    return None
