"""Runs one tier of a study, and sets what `plan` then says of the rest beside what the rest takes.

python benchmarks/time_left.py STUDY

Use a new RLSCALE_HOME. Under a budget, only the tiers that the arms went on to train are counted.
"""

import sys

import rlscale


def main(study: str) -> None:
    before = rlscale.run(study, max_tiers=1).spending.device_hours
    plan = rlscale.plan(study)
    result = rlscale.run(study)
    reached = {arm.id: [tier.reached for tier in arm.tiers] for arm in result.arms}
    hours = [
        tier.cost.device_hours
        for arm in plan.arms
        for tier, was_trained in zip(arm.tiers, reached[arm.id], strict=True)
        if was_trained
    ]
    low, high = (3600 * sum(getattr(each, end) for each in hours) for end in ("low", "high"))
    took, middle = 3600 * (result.spending.device_hours - before), (low * high) ** 0.5
    print(f"{study}: planned {middle:.0f} s ({low:.0f} to {high:.0f}), took {took:.0f} s: {middle / took - 1:+.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
