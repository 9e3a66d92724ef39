"""How far real seeds of one recipe differ, and how often `compare` takes two of them for different recipes.

python benchmarks/seeds.py FOLDER_OF_CURVES
"""

import re
import sys
from collections import defaultdict
from itertools import combinations, product
from pathlib import Path

import numpy as np
from scipy.special import logsumexp
from scipy.stats import chi2, invgamma

from rlscale.components.scaling.compare import compare_entries
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.pairs import Entry

SEED = re.compile(r"-(seed\d+|s\d{3})(?=_)")
VARIANCES = np.geomspace(1e-8, 100, 2000)


def late_scores(curve: Curve) -> Floats:
    return np.asarray(curve.score[curve.compute >= 0.8 * curve.compute[-1]])


def log_likelihood(seeds: list[Curve]) -> Floats:
    """Weigh each of VARIANCES between seeds, apart from the noise that is in each seed's own late mean."""
    late = list(map(late_scores, seeds))
    noise = np.mean([np.mean(np.diff(each) ** 2) / 2 / len(each) for each in late])
    squares, total = len(late) * np.var([each.mean() for each in late]), VARIANCES + noise
    return np.asarray(chi2.logpdf(squares / total, len(late) - 1) - np.log(total))


def fit_spread(recipes: list[list[Curve]]) -> tuple[float, float]:
    """Return the likeliest scale and degrees of freedom of a scaled inverse chi-squared law for recipes' variances."""
    likelihoods = np.array(list(map(log_likelihood, recipes)))

    def evidence(law: tuple[float, float]) -> float:
        scale, freedom = law
        prior = invgamma.logpdf(VARIANCES, freedom / 2, scale=freedom * scale**2 / 2) + np.log(VARIANCES)
        return float(logsumexp(likelihoods + prior, axis=1).sum())

    return max(product(np.arange(0.01, 0.12, 0.005).tolist(), [0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10]), key=evidence)


def main() -> None:
    recipes, (runs, _) = defaultdict(list), read_runs(Path(sys.argv[1]), Selection(None, None, (), None))
    for run in runs:
        if SEED.search(run.name):
            recipes[SEED.sub("", run.name)].append(run.curve)
    recipes = {name: seeds for name, seeds in recipes.items() if len(seeds) > 1}
    rows, speeds = [], []
    for name, seeds in recipes.items():
        spread = np.std([late_scores(each).mean() for each in seeds], ddof=1)
        print(f"{name}: {len(seeds)} seeds, whose last fifths have a standard deviation of {spread:.3f}")
        for a, b in combinations(seeds, 2):
            result = compare_entries([Entry("a", a), Entry("b", b)])
            [pair], best = result.pairs, max(each.probability_best or 0 for each in result.entries)
            higher = max(pair.probability_a_higher, 1 - pair.probability_a_higher)
            rows.append([higher > 0.9, higher > 0.99, best > 0.9, best > 0.99, pair.winner is not None])
            if pair.multiplier and pair.multiplier.value:
                speeds.append(np.log(pair.multiplier.value) / np.sqrt(2))
    print("Scale {:.3f}, with {} degrees of freedom.".format(*fit_spread(list(recipes.values()))))
    print(f"Log speed has a standard deviation of {np.sqrt(np.mean(np.square(speeds))):.2f}, from {len(speeds)} pairs.")
    names = ["higher ceiling over 90%", "over 99%", "best over 90%", "over 99%", "a winner named"]
    print(f"Of {len(rows)} pairs:", ", ".join(f"{n} {c}" for n, c in zip(names, np.sum(rows, axis=0), strict=True)))


if __name__ == "__main__":
    main()
