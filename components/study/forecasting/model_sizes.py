"""A study's models as sizes of one law, and the forecast that is stored before a new size trains."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Record
from rlscale.components.drivers.pace import full_length_step
from rlscale.components.evaluation.measurements import curve_of, measurements, problem_scores, score_id
from rlscale.components.scaling.curve import MIN_POINTS, mean_of_seeds
from rlscale.components.scaling.estimate import Estimate, interpolate
from rlscale.components.scaling.sizes import (
    FEWEST_SIZES,
    ModelSize,
    SizeCheck,
    Sizes,
    across_sizes,
    fit_law,
    untrained_sizes,
)
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store

_SHARES_OF_THE_LONGEST = np.geomspace(1e-4, 10, 5 * 24 + 1)


class StoredSizeForecast(Record):
    time: float
    from_models: list[str]
    tokens: list[float]
    scores: list[Estimate]


def _key(arm: Arm) -> str:
    return f"arms/{arm.id}/forecasts/from-sizes-{score_id(arm.suites[0], arm)}.json"


def _sizes_of(store: Store, arms: Sequence[Arm]) -> list[ModelSize]:
    """Describe each model among one recipe's arms, with the mean of its seeds' curves against tokens."""
    by_model: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        by_model[arm.model_name].append(arm)
    sizes = []
    for name, seeds in by_model.items():
        runs = [measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints()) for arm in seeds]
        runs = [points for points in runs if len(points) >= MIN_POINTS]
        curves = [replace(curve_of(run), compute=np.array([float(c.ledger.tokens) for c, _ in run])) for run in runs]
        spent = runs[0][-1][0].ledger if runs else None
        tokens, flops = (spent.tokens, spent.flops) if spent else full_length_step(seeds[0], seeds[0].recipe.after([]))
        sizes.append(
            ModelSize(name, seeds[0].model.parameters, flops / tokens, mean_of_seeds(curves) if runs else None)
        )
    return sizes


def store_size_forecast(store: Store, arms: Sequence[Arm], arm: Arm) -> None:
    """Forecast an arm that has not trained from the same recipe on models of other sizes, if there are enough."""
    others = [a for a in arms if a.recipe.name == arm.recipe.name and a.model.parameters != arm.model.parameters]
    if len({each.model.parameters for each in others}) < FEWEST_SIZES or store.find(_key(arm), Record):
        return
    if law := fit_law(sizes := _sizes_of(store, others)):
        tokens, names = law.longest * _SHARES_OF_THE_LONGEST, [size.name for size in sizes if size.curve]
        levels = law.predict(ModelSize(arm.model_name, arm.model.parameters, 0), tokens)
        if known := {float(amount): level for amount, level in zip(tokens, levels, strict=True) if level}:
            scores = list(known.values())
            stored = StoredSizeForecast(time=time.time(), from_models=names, tokens=list(known), scores=scores)
            store.create(_key(arm), stored)


def size_laws(
    store: Store, arms: Sequence[Arm], budget: float | None = None, new_sizes: Sequence[float] = ()
) -> list[Sizes]:
    """Fit a law for each recipe. If none has enough sizes, that is said once."""
    by_recipe: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        by_recipe[arm.recipe.name].append(arm)
    enough = len({arm.model.parameters for arm in arms}) >= FEWEST_SIZES
    laws = []
    for recipe, own in list(by_recipe.items())[: None if enough else 1]:
        sizes = _sizes_of(store, own)
        law = across_sizes([*sizes, *untrained_sizes(sizes, new_sizes)], "tokens", None, budget)
        law.recipe, law.checks = recipe, [check for arm in own if (check := _check(store, arm))]
        laws.append(law)
    return [law for law in laws if law.sizes] or laws[:1]


def _check(store: Store, arm: Arm) -> SizeCheck | None:
    """Set a stored forecast beside the arm's latest score."""
    if (stored := store.find(_key(arm), StoredSizeForecast)) is None:
        return None
    points = measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())
    tokens = points[-1][0].ledger.tokens if points else 0
    if (forecast := interpolate(tokens, stored.tokens, stored.scores)) is None:
        return None
    score = float(problem_scores(points[-1][1]).mean())
    return SizeCheck(
        arm=arm.name, tokens=tokens, forecast=forecast, score=score, held=forecast.low <= score <= forecast.high
    )
