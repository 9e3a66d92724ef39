"""The things that happen to a study which someone may want to act on, read from its store."""

from collections.abc import Iterator

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.registry import driver_of
from rlscale.components.evaluation.measurements import measurements, score_id
from rlscale.components.results.reading import tier_results
from rlscale.components.storage.events import Event
from rlscale.components.storage.store import Store
from rlscale.components.study.decisions import parkings, stored_decisions
from rlscale.components.study.forecasting.forecasts import stored_forecasts
from rlscale.components.study.standing import best_checkpoint_of, collapse_of


def milestones_of(store: Store, study: Study, arm: Arm) -> Iterator[Event]:
    """Yield an arm's finished tiers, its missed forecasts and any collapse, on the main suite."""
    driver, suite = driver_of(store, study, arm), arm.suites[0]
    line = driver.history.checkpoints()
    if not (points := measurements(store, arm, suite, line)):
        return
    run = [arm.id, line[0].id]
    tiers = tier_results(driver.tiers(line), line, points, stored_forecasts(store, arm, suite, line))
    for number, tier in enumerate(tiers, 1):
        if tier.score is None:
            continue
        details = {"arm": arm.name, "tier": number, **tier.model_dump(include={"step", "flops", "score", "forecast"})}
        message = f"{arm.name} finished tier {number} at step {tier.step} with a score of {tier.score:.3f}."
        yield Event(
            id=content_id(["finished", run, tier.budget]), kind="tier-finished", message=message, details=details
        )
        if tier.forecast and not tier.forecast_held:
            message += f" That is outside its forecast, which was {tier.forecast.spelt_out()}."
            key = content_id(["missed", run, tier.budget, score_id(suite, arm)])
            yield Event(id=key, kind="forecast-missed", message=message, details=details)
    if collapse := collapse_of(points):
        best = best_checkpoint_of(driver)
        details = {"arm": arm.name, **collapse.model_dump(), "best_checkpoint": best[2].model_dump() if best else None}
        message = f"The score of {arm.name} {collapse}."
        yield Event(id=content_id(["collapse", run]), kind="collapse", message=message, details=details)


def parking_events(store: Store, arms: list[Arm]) -> Iterator[Event]:
    """Yield each time that one of these arms was parked. One that went on and was parked again counts again."""
    every = parkings(stored_decisions(store))
    for arm in arms:
        for parking in every.get(arm.id, []):
            key, message = content_id(["parked", arm.id, parking.tier]), f"{arm.name} was {parking}"
            yield Event(id=key, kind="arm-parked", message=message, details={"arm": arm.name, "tier": parking.tier})
