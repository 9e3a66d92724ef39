"""Scores and their 90% intervals. The uncertainty is over problems: samples of one problem are not independent."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, gammaln, stdtrit

from rlscale.components.scaling.estimate import TAILS, Estimate, Floats


def pass_at_k(n: ArrayLike, correct: ArrayLike, k: int) -> Floats:
    """For each problem, the chance that k of its n samples, drawn without replacement, hold a correct one."""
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
    """The mean of per-problem scores, with a Jeffreys interval at the effective number of trials.

    Unlike a normal interval it stays within 0..1 and does not vanish at 0. `most_trials` is the most
    that one problem can count for: its number of samples.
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
    """The change in score on the same problems."""
    differences = after - before
    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return Estimate(score=mean, low=-1.0, high=1.0)
    # Half an imagined flip, so that no change on few problems is not taken for certainty.
    spread = (np.sum((differences - mean) ** 2) + 0.5) / (count - 1)
    margin = float(stdtrit(count - 1, TAILS[1]) * np.sqrt(spread / count))
    return Estimate(score=mean, low=max(-1.0, mean - margin), high=min(1.0, mean + margin))
