"""The things that happen to a study which someone may want to act on, read from its store."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.registry import driver_of
from rlscale.components.evaluation.measurements import curve_of, measurements, score_id
from rlscale.components.results.reading import tier_results
from rlscale.components.scaling.falls import has_surely_collapsed
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store
from rlscale.components.study.forecasting.forecasts import stored_forecasts
from rlscale.components.study.scheduling.decisions import stored_decisions


@dataclass(frozen=True)
class Milestone:
    id: str
    """It is the same whichever run finds it."""
    kind: Literal["tier-finished", "forecast-missed", "arm-parked", "collapse"]
    message: str
    details: dict[str, Any]


def milestones_of(store: Store, study: Study, arm: Arm) -> Iterator[Milestone]:
    """Yield an arm's finished tiers, its missed forecasts and any collapse, on the main suite."""
    line, suite = ArmHistory(store, arm.id).checkpoints(), arm.suites[0]
    if not (points := measurements(store, arm, suite, line)):
        return
    run = [arm.id, line[0].id]
    tiers = driver_of(store, study, arm).tiers(line)
    for number, tier in enumerate(tier_results(tiers, line, points, stored_forecasts(store, arm, suite, line)), 1):
        if tier.score is None:
            continue
        details = {"arm": arm.name, "tier": number, **tier.model_dump(include={"step", "flops", "score", "forecast"})}
        message = f"{arm.name} finished tier {number} at step {tier.step} with a score of {tier.score:.3f}."
        yield Milestone(content_id(["finished", run, tier.budget]), "tier-finished", message, details)
        if tier.forecast and not tier.forecast_held:
            message += f" That is outside its forecast, which was {tier.forecast.spelt_out()}."
            key = content_id(["missed", run, tier.budget, score_id(suite, arm)])
            yield Milestone(key, "forecast-missed", message, details)
    if has_surely_collapsed(curve := curve_of(points)):
        step, peak, score = points[-1][0].step, float(curve.score.max()), float(curve.score[-1])
        message = f"The score of {arm.name} collapsed from {peak:.3f} to {score:.3f} by step {step}."
        yield Milestone(
            content_id(["collapse", run]), "collapse", message, {"arm": arm.name, "step": step, "score": score}
        )


def parkings(store: Store, arms: list[Arm]) -> Iterator[Milestone]:
    """Yield each time that one of these arms was parked. One that went on and was parked again counts again."""
    names = {arm.id: arm.name for arm in arms}
    for decision in stored_decisions(store):
        for entry in (each for each in decision.entries if each.action == "park"):
            for arm_id in (each for each in entry.arms if each in names):
                message = f"{names[arm_id]} was parked after tier {entry.tiers_finished}, since {entry.reason}"
                details = {"arm": names[arm_id], "tier": entry.tiers_finished}
                yield Milestone(content_id(["parked", arm_id, entry.tiers_finished]), "arm-parked", message, details)
