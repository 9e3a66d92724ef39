"""The study in sweep.yaml with its budget, beside training every arm and beside successive halving on those curves.

    python benchmarks/sweep.py FOLDER [--set KEY=VALUE ...]

Each seed is a sweep of its own. The stores stay in FOLDER, so a second call trains nothing.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

from in_process import run_here

import rlscale
from rlscale.components.budget.account import Account
from rlscale.components.drivers.checkpoints import tier_ends
from rlscale.components.evaluation.measurements import measurements, problem_scores
from rlscale.components.storage.history import ArmHistory
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.study.standing import best_arm

NEAR = 0.02
SEEDS = range(5)


def by_tier(run: StudyRun) -> dict[str, list[tuple[float, float]]]:
    """Return each arm's score at the end of each tier, and the FLOPs up to there with evaluation."""
    table = {}
    for arm in run.manifest.arms:
        line = ArmHistory(run.store, arm.id).checkpoints()
        points = measurements(run.store, arm, arm.suites[0], line)
        table[arm.name] = [
            (problem_scores(seen[-1][1]).mean(), seen[-1][0].ledger.flops + sum(e.ledger.flops for _, e in seen[1:]))
            for end in tier_ends(run.study.tiers, line)
            if (seen := [point for point in points if end is None or point[0].step <= end.steps])
        ]
    return table


def halving(table: dict[str, list[tuple[float, float]]], first_cut: int) -> tuple[str, float]:
    """Keep the better half after each tier from `first_cut` on. Return the winner and the FLOPs spent."""
    going, spent = list(table), {}
    for tier in range(len(table[going[0]])):
        spent |= {name: table[name][tier][1] for name in going}
        ranked = [name for _, name in sorted(((table[name][tier][0], name) for name in going), reverse=True)]
        going = ranked[: math.ceil(len(going) / 2)] if tier + 1 >= first_cut else ranked
    return going[0], sum(spent.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    outcomes: dict[str, list[tuple[float, float]]] = {}
    for seed in SEEDS:
        study = rlscale.load_study(Path(__file__).with_suffix(".yaml"), [*options.overrides, f"seeds=[{seed}]"])
        everything = run_here(study.model_copy(update={"budget": None}), options.folder / f"everything-{seed}")
        budgeted = run_here(study, options.folder / f"budgeted-{seed}")
        table, whole = by_tier(everything), Account(everything.store, everything.manifest).read_store().flops
        final, found = (
            {name: tiers[-1][0] for name, tiers in table.items()},
            best_arm(budgeted.store, budgeted.manifest),
        )
        assert found
        picks = {"rlscale": (found.name, Account(budgeted.store, budgeted.manifest).read_store().flops)}
        picks |= {f"halving from tier {tier}": halving(table, tier) for tier in (1, 2)}
        # What the budgeted study's own arm ended on, in case it fell short of the top.
        scores = {method: final[name] for method, (name, _) in picks.items()}
        scores["rlscale"] = by_tier(budgeted)[found.name][-1][0]
        best = max(final.values())
        near = sum(best - score <= NEAR for score in final.values())
        print(
            f"seed {seed}: best {best:.3f}, median {sorted(final.values())[len(final) // 2]:.3f}, {near} within {NEAR}"
        )
        for method, (name, flops) in picks.items():
            outcomes.setdefault(method, []).append((best - scores[method], flops / whole))
            print(f"  {method:22}{name:58}regret {best - scores[method]:.3f}, compute {flops / whole:.1%}", flush=True)
    print(f"\n| method | within {NEAR} | mean regret | worst regret | mean compute | most compute |\n{'|---' * 6}|")
    for method, results in outcomes.items():
        regrets, shares = zip(*results, strict=True)
        cells = [f"{sum(each <= NEAR for each in regrets)} of {len(regrets)}", f"{fmean(regrets):.3f}"]
        cells += [f"{max(regrets):.3f}", f"{fmean(shares):.0%}", f"{max(shares):.0%}"]
        print(f"| {method} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
