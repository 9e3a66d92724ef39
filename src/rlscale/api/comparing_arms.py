"""`compare` for a study: its recipes in any unit of compute."""

from collections.abc import Sequence
from dataclasses import replace

from rlscale.api.logs import amount_and_unit, check_computes
from rlscale.api.studies import StudyLike, store_of
from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Unit
from rlscale.components.core.units import compact
from rlscale.components.drivers.registry import driver_of, with_all_arms
from rlscale.components.scaling.compare import compare_entries
from rlscale.components.scaling.comparison import Comparison
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.logs.names import words_of
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.study.forecasting.entries import arm_entries, comparison_unit, next_tier_factor
from rlscale.components.study.forecasting.model_sizes import size_laws

_UNITS: dict[Unit, str] = {"flops": "FLOPs", "tokens": "tokens", "steps": "steps", "device_hours": "device-hours"}
# A step or a token takes more FLOPs than this, so a bare number that is so far ahead was probably meant as FLOPs.
_FARTHEST_REACH_WITH_NO_UNIT = 1e4


def compare_arms(
    study: StudyLike,
    overrides: Sequence[str],
    arms: Sequence[str],
    spread: float,
    horizon: float | str | None,
    target: float | None,
    ceiling: float | None,
    new_sizes: Sequence[float],
) -> Comparison:
    at, named_unit = (None, None) if horizon is None else amount_and_unit(horizon)
    store = store_of(study, overrides)
    manifest = with_all_arms(store, load_manifest(store))
    chosen = [arm for arm in manifest.arms if not arms or any(part in arm.name for part in arms)]
    unit: Unit = comparison_unit(store, chosen)
    if named_unit:
        unit = _unit_named(named_unit)
    elif at is not None and unit != "steps":
        unit = manifest.study.tiers.unit
    for arm in chosen:
        if (spent := ArmHistory(store, arm.id).ledger()).steps and not spent.spent(unit):
            raise UserError(f"{arm.name} has no count of {_UNITS[unit]}. Give --at in steps, as in --at '500 steps'.")
    entries, notes = arm_entries(store, manifest, arms, unit=unit)
    if len(entries) < 2:
        raise UserError(
            f"'{manifest.study.name}' does not have two recipes or models with {MIN_POINTS} evaluated "
            "checkpoints each. Add one to the study, or train them further."
        )
    if at is not None:
        _check_compute_of_a_study(at, [entry.curve for entry in entries], unit, is_named=bool(named_unit))
    comparison = compare_entries(
        [replace(entry, curve=replace(entry.curve, ceiling=ceiling)) for entry in entries],
        spread,
        next_tier_factor(store, manifest),
        at=at,
        target=target,
        unit=_UNITS[unit],
        score_name=manifest.study.suites[0].name,
    )
    comparison.warnings = notes
    comparison.brief.hint = ""
    if new_sizes or len(manifest.study.models) > 1:
        own = [arm for arm in chosen if driver_of(store, manifest.study, arm).knows_recipe]
        comparison.sizes = size_laws(store, own, at if unit == "flops" else None, new_sizes)
    return comparison


def _unit_named(words: str) -> Unit:
    for unit, name in _UNITS.items():
        if words.removesuffix("s") == words_of(name).removesuffix("s"):
            return unit
    raise UserError(f"A study's compute is not counted in '{words}'. Choose from: {', '.join(_UNITS.values())}.")


def _check_compute_of_a_study(at: float, curves: Sequence[Curve], unit: Unit, *, is_named: bool) -> None:
    try:
        check_computes([at], curves, _UNITS[unit])
    except UserError as error:
        other = "500 steps" if unit == "flops" else "1e21 flops"
        raise UserError(f"{error} Or name another, as in --at '{other}'.") from None
    furthest = max(curve.compute[-1] for curve in curves)
    if not is_named and unit != "flops" and at > _FARTHEST_REACH_WITH_NO_UNIT * furthest:
        raise UserError(
            f"This study counts {_UNITS[unit]}, and has come to {compact(furthest)}, far short of {compact(at)}. "
            f"Name the unit that you mean, as in --at '{at:g} flops'."
        )
