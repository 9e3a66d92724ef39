"""Scores with their intervals: means over problems, paired gains, and pass@k within and beyond the samples drawn."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from scipy.special import betaincinv, gammaln, stdtrit

from rlscale.components.core.units import count_of
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats

_RESAMPLES = 2000
_TESTED_REACH = 100


def pass_at_k(n: ArrayLike, correct: ArrayLike, k: int) -> Floats:
    """Return each problem's chance that k of its n samples, drawn without replacement, hold a correct one."""
    total = np.asarray(n, dtype=float)
    wrong = total - np.asarray(correct, dtype=float)
    if k < 1 or np.any(k > total):
        raise ValueError(f"pass@{k} needs k between 1 and the number of samples")
    if k == 1:
        return np.asarray((total - wrong) / total)
    enough = np.maximum(wrong, k)
    log_all_wrong = (gammaln(enough + 1) - gammaln(total + 1)) - (gammaln(enough - k + 1) - gammaln(total - k + 1))
    return np.where(wrong < k, 1.0, 0.0 - np.expm1(log_all_wrong))


def mean_score(scores: Floats, most_trials: float = 1.0) -> Estimate:
    """Average the problems' scores, with a Jeffreys interval at the effective number of trials.

    Unlike a normal interval, it stays within 0..1 and does not vanish at 0. A problem counts for at most `most_trials`.
    """
    count, mean = len(scores), float(np.mean(scores))
    trials = float(count)
    if count > 1 and 0 < mean < 1:
        # One imagined all-or-nothing problem keeps a lucky small spread from narrowing the interval.
        spread = (np.sum((scores - mean) ** 2) + mean * (1 - mean)) / count
        trials = float(np.clip(count * mean * (1 - mean) / spread, count, count * most_trials))
    low, high = betaincinv(trials * mean + 0.5, trials * (1 - mean) + 0.5, TAILS)
    return Estimate(score=mean, low=min(float(low), mean), high=max(float(high), mean))


def paired_gain(before: Floats, after: Floats) -> Estimate:
    """Estimate the change in score on the same problems."""
    differences = after - before
    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return Estimate(score=mean, low=-1.0, high=1.0)
    # Half an imagined flip, so that no change on few problems is not taken for certainty.
    spread = (np.sum((differences - mean) ** 2) + 0.5) / (count - 1)
    margin = float(stdtrit(count - 1, TAILS[1]) * np.sqrt(spread / count))
    return Estimate(score=mean, low=max(-1.0, mean - margin), high=min(1.0, mean + margin))


class PassAt(Estimate):
    k: int
    extrapolated: bool


class PassAtKs(BaseModel):
    problems: int
    n: int
    """The fewest samples that any problem has."""
    pass_at_k: list[PassAt]
    warnings: list[str]


def estimate_pass_at_k(n: Floats, correct: Floats, ks: Sequence[int]) -> PassAtKs:
    fewest, most = int(n.min()), int(n.max())
    rows = [PassAt(k=k, extrapolated=k > fewest, **dict(_pass_at(n, correct, k))) for k in ks]
    warnings = []
    if between := [k for k in ks if fewest < k <= most]:
        short = count_of(int(np.sum(n < max(between))), "problem")
        warnings.append(
            f"pass@{max(between)} is extrapolated for {short} with fewer than {max(between)} samples, "
            "and measured for the rest."
        )
    if max(ks) > most:
        warnings.append(f"Beyond k = {most}, the most samples of any problem, pass@k is extrapolated.")
    if max(ks) > _TESTED_REACH * np.quantile(n, 0.1):
        warnings.append(f"Extrapolation has been checked only up to {_TESTED_REACH} times the samples drawn.")
    return PassAtKs(problems=len(n), n=fewest, pass_at_k=rows, warnings=warnings)


def _pass_at(n: Floats, correct: Floats, k: int) -> Estimate:
    """Measure the problems that have k samples, and extrapolate the rest in groups with about as many as each other."""
    shares, scores, margins = [], [], []
    left = n < k
    while left.any():
        group = left & (n > n[left].max() / 2)
        estimate, left = _extrapolate(n[group], correct[group], k), left & ~group
        # The group is extended from its fewest samples, but a problem that any sample solved is solved.
        score = max(estimate.score, float(np.mean(correct[group] > 0)))
        shares.append(group.mean())
        scores.append(score)
        margins.append([estimate.score - estimate.low, max(estimate.high - score, 0)])
    # Extrapolations err together, so their margins add; the measured problems' margin is independent of them.
    total, margin = float(np.dot(shares, scores)), np.dot(shares, np.reshape(margins, (-1, 2)))
    if (enough := n >= k).any():
        measured = mean_score(pass_at_k(n[enough], correct[enough], k), float(n[enough].mean()) / k)
        if enough.all():
            return measured
        total += enough.mean() * measured.score
        own_margin = np.array([measured.score - measured.low, measured.high - measured.score])
        margin = np.hypot(margin, enough.mean() * own_margin)
    total = min(total, 1.0)
    return Estimate(score=total, low=max(total - margin[0], 0), high=min(total + margin[1], 1))


def _extrapolate(n: Floats, correct: Floats, k: int) -> Estimate:
    """Extend pass@k from the measured pass@n, taking -log(pass@k) to fall as a power of k (Schaeffer et al. 2025)."""
    fewest = int(n.min())
    ks = np.unique(np.geomspace(max(1, fewest / 10), fewest, 10).round().astype(int))
    kinds, counts = np.unique(np.column_stack([n, correct]), axis=0, return_counts=True)
    # Two imagined half problems, solved once and never, keep the interval open where the counts show neither.
    kinds, weights = np.vstack([kinds, [fewest, 1], [fewest, 0]]), np.append(counts, [0.5, 0.5])
    passes = np.column_stack([pass_at_k(kinds[:, 0], kinds[:, 1], int(each)) for each in ks])
    rng = np.random.default_rng(0)
    measured = (counts @ passes[:-2] / counts.sum())[None]
    score = float(_along_the_line(measured, ks, k, np.ones(1))[0])
    # The line can bend either way, or stop where the rest of the problems cannot be solved at all.
    bend = rng.uniform(0.5, 1.4, _RESAMPLES) if len(ks) > 1 else rng.uniform(0, 4, _RESAMPLES)
    low, high = np.quantile(_along_the_line(rng.dirichlet(weights, _RESAMPLES) @ passes, ks, k, bend), TAILS)
    return Estimate(score=score, low=min(low, score), high=max(high, score))


def _along_the_line(passes: Floats, ks: Floats, k: int, bend: Floats) -> Floats:
    height = np.log(-np.log(np.clip(passes, 1e-300, 1 - 1e-12)))
    # One sample a problem shows no slope, so a typical one stands in.
    slope = np.polyfit(np.log(ks), height.T, 1)[0] if len(ks) > 1 else -0.25
    extended = np.exp(-np.exp(height[:, -1] + bend * np.minimum(slope, 0) * np.log(k / ks[-1])))
    # k tries cannot do better than k / n independent rounds of n.
    return np.asarray(np.clip(extended, passes[:, -1], np.minimum(1, passes[:, -1] * k / ks[-1])))
