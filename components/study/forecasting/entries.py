"""A study's arms as entries of a comparison: one for each model and recipe, with its seeds as repeats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.ledger import ComputeUnit, shared_unit
from rlscale.components.core.settings.grid import value_of
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Model, Unit
from rlscale.components.evaluation.measurements import Measured, measurements, problem_scores
from rlscale.components.scaling.curve import MIN_POINTS, Curve, mean_of_seeds
from rlscale.components.scaling.grids import Cell
from rlscale.components.scaling.pairs import Entry
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.study.forecasting.forecasts import StoredRuns, curve_with_misses
from rlscale.components.study.standing import has_stopped


def arm_entries(
    store: Store,
    manifest: Manifest,
    containing: Sequence[str] = (),
    stored: StoredRuns | None = None,
    unit: Unit | None = None,
) -> tuple[list[Entry], list[str]]:
    """Return an entry for each model and recipe on the main suite, and notes on the arms that were left out.

    Without a `unit`, the curves are in FLOPs if all arms have them.
    """
    for part in containing:
        if not any(part in arm.name for arm in manifest.arms):
            raise UserError(f"No arm's name contains '{part}'. The arms: {', '.join(a.name for a in manifest.arms)}.")
    arms = [arm for arm in manifest.arms if not containing or any(part in arm.name for part in containing)]
    seeds: dict[str, list[tuple[Arm, list[Measured]]]] = {}
    stopped: dict[str, list[bool]] = {}
    notes, groups = [], manifest.seeds()
    for arm in arms:
        line = (history := ArmHistory(store, arm.id)).checkpoints()
        points = measurements(store, arm, arm.suites[0], line)
        if len(points) < MIN_POINTS:
            notes.append(f"{arm.name} is left out: it has fewer than {MIN_POINTS} evaluated checkpoints.")
        else:
            seeds.setdefault(arm.name_without_seed, []).append((arm, points))
            is_stopped = has_stopped(history, manifest.study, arm, line)
            stopped.setdefault(arm.name_without_seed, []).append(is_stopped)
    # Every model starts from the same problems, and may then drop its own.
    sets = [arm.suites[0].problems for arm in arms]
    same_problems = len({each.fingerprint for each in sets}) == 1 or not any(each.dropped for each in sets)
    entries, stored = [], stored or StoredRuns(store)
    if (shared := comparison_unit(store, arms)) == "steps" and len(seeds) > 1:
        notes.append("These are compared by steps, since one has no count of tokens. A step may cost more in one.")
    unit = unit or shared
    for name, measured in seeds.items():
        runs = [points for _, points in measured]
        curves = [curve_with_misses(store, arm, arm.suites[0], points, unit) for arm, points in measured]
        going = [points for points, is_stopped in zip(runs, stopped[name], strict=True) if not is_stopped]
        if going:
            furthest = max(curve.compute[-1] for curve in curves)
            curves = [_held(each, furthest) if held else each for each, held in zip(curves, stopped[name], strict=True)]
        curve = mean_of_seeds(curves)
        last = np.mean([problem_scores(points[-1][1]) for points in runs], axis=0)
        if len(curve) >= MIN_POINTS:
            related = stored.related_to(groups[name], manifest.arms[0].suites[0].name, going or runs)
            spent = runs[0][-1][0].ledger
            # Related runs come in this arm's FLOPs.
            related = [run.scaled(spent.spent(unit) / spent.flops) for run in related] if shared == "flops" else []
            entries.append(Entry(name, curve, last if same_problems else None, related))
    return entries, notes


def grid_cells(manifest: Manifest, entries: Sequence[Entry]) -> list[Cell]:
    """Place each entry in the study's grid. The models and recipes that the grid was spread over are its blocks."""
    study, by_name = manifest.study, {entry.name: entry for entry in entries}
    if not study.varied:
        return []
    models, recipes = _places(study.models, "models", study.varied), _places(study.recipes, "recipes", study.varied)
    return [
        Cell(by_name[name], of_model | of_recipe, (model_block, recipe_block))
        for model, of_model, model_block in models
        for recipe, of_recipe, recipe_block in recipes
        if (name := f"{model}/{recipe}") in by_name
    ]


def _places(
    items: Sequence[Model | Recipe], group: str, varied: Sequence[str]
) -> list[tuple[str, dict[str, Any], int]]:
    """Give each item its name, its values of the varied keys, and the number of items before it with the same."""
    places, seen = [], Counter[str]()
    for item in items:
        values = {key: to_jsonable_python(value_of(item, key)) for key in varied if key.startswith(f"{group}.")}
        places.append((item.name, values, seen[repr(values)]))
        seen[repr(values)] += 1
    return places


def comparison_unit(store: Store, arms: Sequence[Arm]) -> ComputeUnit:
    return shared_unit(ArmHistory(store, arm.id).ledger() for arm in arms)


def _held(curve: Curve, up_to: float) -> Curve:
    """Hold a seed that has stopped at its last score. Leaving it out would flatter its recipe."""
    assert curve.sampling_error is not None
    score, error = (np.r_[each, each[-1]] for each in (curve.score, curve.sampling_error))
    return replace(curve, compute=np.r_[curve.compute, 2 * up_to], score=score, sampling_error=error)


def next_tier_factor(store: Store, manifest: Manifest) -> float:
    """Return the next tier's compute over that of the arm that is furthest on. Past the top, the ladder is extended."""
    tiers = manifest.study.tiers
    furthest = max((ArmHistory(store, arm.id).ledger() for arm in manifest.arms), key=lambda ledger: ledger.flops)
    ladder, spent = tiers.ladder, furthest.spent(tiers.unit)
    if spent and spent < ladder[-1]:
        return next(amount for amount in ladder if amount > spent) / spent
    return tiers.last_ratio
