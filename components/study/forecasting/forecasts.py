"""An arm's forecasts, and the stored runs that they may learn from: other arms, and earlier work on the same task.

A forecast is made before the training that it predicts, and never filled in afterwards.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.settings.grading import is_judge
from rlscale.components.core.settings.schema import Study, Unit
from rlscale.components.drivers.registry import arms_by_id
from rlscale.components.evaluation.measurements import Measured, curve_of, measurements, score_id, unit_of
from rlscale.components.scaling.curve import MIN_POINTS, Curve, Miss
from rlscale.components.scaling.forecast import StoredForecast, make_forecast
from rlscale.components.scaling.related import LEAST_LEAD, RelatedRun
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import MANIFEST_KEY, Manifest, stored_arms
from rlscale.components.storage.store import Store, store_at

MOST_RELATED_ARMS = 24
# What makes two environments the same task. Prompts, and how many problems are held out, may differ.
_TOOLS = {"tools", "environment_factory", "openenv", "max_turns"}
_TASK = {"source", "subset", "split", "options", "columns", "reader", "verifier", "strict_verifier", "rewards"}


def forecast_key(arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> str:
    return f"arms/{arm.id}/forecasts/{checkpoint.lasting_id}-{score_id(suite, arm)}.json"


def store_forecast(store: Store, arm: Arm, suite: SuiteProblems) -> None:
    """Forecast a suite's score from the arm's newest checkpoint, so that nothing later than its inputs exists yet."""
    line = ArmHistory(store, arm.id).checkpoints()
    points = measurements(store, arm, suite, line)
    if len(points) < MIN_POINTS:
        return
    related = StoredRuns(store).related_to([arm], suite.name, [points])
    forecast = make_forecast(curve_with_misses(store, arm, suite, points), related, from_step=points[-1][0].step)
    store.create(forecast_key(arm, suite, line[-1]), forecast)


def stored_forecasts(store: Store, arm: Arm, suite: SuiteProblems, line: Sequence[Checkpoint]) -> list[StoredForecast]:
    """Return the forecasts that were made from any of these checkpoints, oldest first."""
    return [found for each in line if (found := store.find(forecast_key(arm, suite, each), StoredForecast))]


def curve_with_misses(
    store: Store, arm: Arm, suite: SuiteProblems, points: Sequence[Measured], unit: Unit | None = None
) -> Curve:
    """Make an arm's curve for a forecast. A stored one is due where the next was made, or else at the last point."""
    curve, steps = curve_of(points, arm.recipe, unit), [checkpoint.step for checkpoint, _ in points]
    forecasts = stored_forecasts(store, arm, suite, [checkpoint for checkpoint, _ in points])
    starts = [bisect_left(steps, forecast.from_step) for forecast in forecasts]
    misses = []
    for forecast, (start, due) in zip(forecasts, pairwise([*starts, len(points) - 1]), strict=True):
        size = forecast.size_of_miss(points[due][0].ledger.spent(unit_of(points)), curve.score[due])
        # Just after a forecast is made, its miss is only the noise of an evaluation.
        if size is not None and curve.compute[due] >= LEAST_LEAD * curve.compute[start]:
            misses.append(Miss(curve.compute[start], curve.compute[due], size))
    return replace(curve, misses=tuple(misses))


@dataclass
class _StoredArm:
    name: str
    store: Store
    study: Study
    arm: Arm

    @cached_property
    def tokens(self) -> int:
        return ArmHistory(self.store, self.arm.id).ledger().tokens

    @cached_property
    def suites(self) -> dict[str, Any]:
        """Describe what the arm trains on and what each suite scores, in terms that do not depend on the model."""
        tasks = {each.name: each.model_dump(include=_TASK | _TOOLS) for each in self.study.environments}
        for each in self.arm.environments:
            # All judges go by one name, whatever their rubric.
            tasks[each.name] |= {"judge": each.verifier_id} if is_judge(each.verifier) else {}
        return {
            suite.name: [
                list(tasks.values()),
                tasks.get(suite.environment or ""),
                suite.data,
                suite.verifier,
                suite.max_turns,
            ]
            for suite in self.study.suites
        }


class StoredRuns:
    """Reads each arm at most once. Another study that cannot be read is passed over, since nothing depends on it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._curves: dict[tuple[str, str], Curve] = {}

    def related_to(self, arms: Sequence[Arm], suite: str, seeds: Sequence[Sequence[Measured]]) -> list[RelatedRun]:
        """Find the runs that went further than the shortest of these seeds on a suite, this study's first.

        If there is room, the shorter runs whose forecasts have come due follow, since their misses tell too.
        """
        points = min(seeds, key=lambda each: each[-1][0].ledger.flops if each else 0)
        if len(points) < MIN_POINTS:
            return []
        own, spent = next((each for each in self._own_arms if each.arm.id == arms[0].id), None), points[-1][0].ledger
        if own is None or suite not in own.suites or not spent.tokens:
            return []
        task, lead, seen = own.suites[suite], LEAST_LEAD * spent.tokens, {arm.id for arm in arms}
        further = self._runs(task, lead, seen)
        shorter = (run for run in self._runs(task, 0, seen) if run.curve.misses)
        # Models of different sizes learn by the token, not by the FLOP, so runs are lined up by their tokens.
        return [run.scaled(spent.flops / spent.tokens) for run in islice(chain(further, shorter), MOST_RELATED_ARMS)]

    def _runs(self, task: Any, tokens: float, seen: set[str]) -> Iterator[RelatedRun]:
        """Yield a task's runs of more than some tokens, with tokens as their compute, and add them to those seen."""
        for each in [*self._own_arms, *self._other_studies_arms]:
            suite = next((suite for suite in each.arm.suites if each.suites.get(suite.name) == task), None)
            with suppress(RlscaleError, OSError):
                if suite and each.arm.id not in seen and each.tokens > tokens:
                    seen.add(each.arm.id)
                    if (key := (each.arm.id, suite.name)) not in self._curves:
                        line = ArmHistory(each.store, each.arm.id).checkpoints()
                        points = measurements(each.store, each.arm, suite, line)
                        self._curves[key] = curve_with_misses(each.store, each.arm, suite, points, "tokens")
                    if len(self._curves[key]):
                        yield RelatedRun(each.name, self._curves[key])

    @cached_property
    def _own_arms(self) -> list[_StoredArm]:
        return _arms_in(self._store, "")

    @cached_property
    def _other_studies_arms(self) -> list[_StoredArm]:
        root, _, own_name = self._store.address.rstrip("/").rpartition("/")
        arms: list[_StoredArm] = []
        # Only a study that is stored under its own name shares its root with other studies.
        if self._own_arms and self._own_arms[0].study.name == own_name:
            with suppress(RlscaleError, OSError):
                for name in store_at(root).backend.children(""):
                    with suppress(RlscaleError, OSError):
                        arms += _arms_in(store_at(f"{root}/{name}"), f"{name}: ") if name != own_name else []
        return arms


def _arms_in(store: Store, prefix: str) -> list[_StoredArm]:
    """List a study's current arms, and then its earlier ones, newest first."""
    if (manifest := store.find(MANIFEST_KEY, Manifest)) is None:
        return []
    current = arms_by_id(store, manifest).values()
    arms = {arm.id: _StoredArm(prefix + arm.name, store, manifest.study, arm) for arm in current}
    for arm_id, entry in reversed(stored_arms(store).items()):
        earlier = _StoredArm(f"{prefix}{entry.name} ({arm_id})", store, entry.manifest.study, entry.manifest.arms[0])
        arms.setdefault(arm_id, earlier)
    return list(arms.values())
