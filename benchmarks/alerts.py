"""What `rlscale watch` would have said of real runs, had it looked after every line.

python benchmarks/alerts.py FOLDER_OF_CURVES

A run has collapsed if its last tenth is 30% below its best level. Plateaus are looked for at every 25% of compute.
"""

import sys
from multiprocessing import Pool
from pathlib import Path

import numpy as np

from rlscale.components.scaling.advice import advise
from rlscale.components.scaling.curve import MIN_POINTS, Curve, last_tenth
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.level import Smoothed, has_collapsed, has_surely_collapsed
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection

WORTH_HAVING = 0.05
MOMENTS = {
    "Plateau": lambda advice: "plateau" in advice.alerts,
    "Advice to stop": lambda advice: advice.action == "stop",
    "First grounds to stop": lambda advice: advice.has_grounds_to_stop,
}


def collapse_alert(curve: Curve) -> tuple[float | None, float | None]:
    """Return where the run collapsed, as hindsight shows, and where it was first flagged."""
    smoothed = Smoothed(curve)
    flagged = next((at for at in curve.compute if has_surely_collapsed(curve.up_to(at))), None)
    if not has_collapsed(last_tenth(curve)[1], smoothed.level.max()):
        return None, flagged
    is_down = has_collapsed(smoothed.at(curve.compute), np.maximum.accumulate(smoothed.at(curve.compute)))
    return curve.compute[min(np.flatnonzero(~is_down)[-1] + 1, len(curve) - 1)], flagged


def gains_given_up(curve: Curve) -> list[float | None]:
    """Return what the run went on to gain after each of `MOMENTS`, or None for one that never came."""
    looks = curve.compute[np.unique(np.searchsorted(curve.compute, curve.compute[-1] / 1.25 ** np.arange(1, 40)))]
    shown = [each for each in map(curve.up_to, looks) if len(each) >= MIN_POINTS]
    gains: dict[str, float] = {}
    for so_far in shown:
        advice = advise(diagnose(so_far))
        for name, has_come in MOMENTS.items():
            if name not in gains and has_come(advice):
                gains[name] = last_tenth(curve)[1] - float(Smoothed(curve).at(so_far.compute[-1]))
        if len(gains) == len(MOMENTS):
            break
    return [gains.get(name) for name in MOMENTS]


if __name__ == "__main__":
    curves = [run.curve for run in read_runs(Path(sys.argv[1]), Selection())[0]]
    with Pool() as pool:
        found = pool.map(collapse_alert, curves, 4)
        collapsed = [(curve, at, flagged) for curve, (at, flagged) in zip(curves, found, strict=True) if at is not None]
        caught = [(curve, at, flagged) for curve, at, flagged in collapsed if flagged is not None]
        healthy = [flagged for at, flagged in found if at is None]
        lines = [len(curve.up_to(flagged)) - len(curve.up_to(at)) for curve, at, flagged in caught]
        shares = [(flagged - at) / curve.compute[-1] for curve, at, flagged in caught]
        print(f"Flagged {len(caught)} of {len(collapsed)} collapses.")
        print(f"Lines late: median {np.median(lines):.0f}, nine in ten within {np.quantile(lines, 0.9):.0f}.")
        print(
            f"Late by a share of the run: median {np.median(shares):.0%}, nine in ten {np.quantile(shares, 0.9):.0%}."
        )
        alarms = sum(each is not None for each in healthy)
        print(f"False alarms: {alarms} of {len(healthy)} healthy runs, {alarms / len(healthy):.1%}.", flush=True)
        if "--collapses" not in sys.argv:
            for name, gains in zip(MOMENTS, zip(*pool.map(gains_given_up, curves, 2), strict=True), strict=True):
                gains = np.array([gain for gain in gains if gain is not None])
                print(f"{name}: {len(gains)} runs, {np.sum(gains > WORTH_HAVING)} of which gained {WORTH_HAVING} more.")
