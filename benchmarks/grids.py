"""How often a grid's best value is named where one was planted, and where there is none.

python benchmarks/grids.py [TRIALS]
"""

import math
import sys
from itertools import product

import numpy as np

from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.grids import Cell, compare_settings
from rlscale.components.scaling.pairs import Entry
from rlscale.components.scaling.related import RelatedRun

COMPUTE = 2.0 ** (np.arange(-16, 1) / 2)
TIERS = (0.125, 0.25, 0.5, 1.0)
NOISE, SEED_LUCK, OTHER_EFFECT = 0.01, 0.02, 0.05


def grid(rng: np.random.Generator, gap: float, *, parks: bool) -> tuple[list[Cell], int]:
    """Draw sigmoids for 3 x 4 values. One of the three has a ceiling that is higher by `gap`, and is returned too."""
    planted, others = int(rng.integers(3)), rng.normal(0, OTHER_EFFECT, 4)
    curves = {}
    for a, b in product(range(3), range(4)):
        ceiling = 0.6 + gap * (a == planted) + others[b] + rng.normal(0, SEED_LUCK)
        level = 0.2 + (ceiling - 0.2) / (1 + (rng.lognormal(np.log(0.08), 0.25) / COMPUTE) ** 1.5)
        curves[a, b] = Curve(COMPUTE, level + rng.normal(0, NOISE, len(COMPUTE)), np.full(len(COMPUTE), NOISE))
    going = list(curves)
    for end in TIERS[:-1] if parks else ():
        going.sort(key=lambda cell, end=end: -curves[cell].up_to(end * 1.001).score[-1])
        kept = math.ceil(len(going) / 2)
        curves |= {cell: curves[cell].up_to(end * 1.001) for cell in going[kept:]}
        going = going[:kept]
    related = [RelatedRun(str(cell), curve) for cell, curve in curves.items()]
    entries = {cell: Entry(str(cell), curve, related=related) for cell, curve in curves.items()}
    return [Cell(entry, {"a": a, "b": b}) for (a, b), entry in entries.items()], planted


def trial(seed: int, gap: float, *, parks: bool) -> list[bool]:
    """Say whether the planted value was named at the top, and at any compute; then the same of the other values."""
    cells, planted = grid(np.random.default_rng(seed), gap, parks=parks)
    ladder = compare_settings(cells)[0].by_compute
    right = [each.is_sure and gap > 0 and each.best == planted for each in ladder]
    wrong = [each.is_sure and not is_right for each, is_right in zip(ladder, right, strict=True)]
    return [right[-1], any(right), wrong[-1], any(wrong)]


def main(trials: int) -> None:
    print("| arms | planted gap | named at the top | at any compute | a wrong one at the top | at any compute |")
    print("|---" * 6 + "|")
    for parks, gap in product((False, True), (0.0, 0.1, 0.2)):
        shares = np.mean([trial(seed, gap, parks=parks) for seed in range(trials)], axis=0)
        cells = ["halved at each tier" if parks else "all to the top", str(gap), *(f"{each:.0%}" for each in shares)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
