"""Turning a study's `grid` into its recipes and models, one for each combination of values."""

import math
import re
from collections.abc import Sequence
from copy import deepcopy
from itertools import product
from typing import Any

from pydantic import BaseModel

from rlscale.components.core.rows import with_dotted_keys
from rlscale.components.core.settings.fields import LONGEST_NAME, as_list, name_from

MAX_ARMS = 50_000
# The key that an item may be written as, and the item where the study lists none.
_GROUPS = {"recipes": ("algorithm", ["grpo"]), "models": ("source", [{}])}


def expand_grid(study: dict[str, Any]) -> dict[str, Any]:
    """Return a study as it was written, with its grid spelt out."""
    study = dict(study)
    if not isinstance(grid := study.pop("grid") or {}, dict):
        raise ValueError("grid must give a list of values for each key, as in {recipes.lr: [1e-6, 3e-6]}")
    axes = {key: _values(key, values) for key, values in with_dotted_keys(grid).items()}
    items = {group: as_list(study.get(group, default)) for group, (_, default) in _GROUPS.items()}
    arms = math.prod(map(len, [*axes.values(), *items.values(), as_list(study.get("seeds", [0]))]))
    if arms > MAX_ARMS:
        raise ValueError(f"the grid makes {arms:,} arms, past the limit of {MAX_ARMS:,}; list fewer values")
    for group in _GROUPS:
        if own := {key.partition(".")[2]: values for key, values in axes.items() if key.startswith(f"{group}.")}:
            study[group] = [each for item in items[group] for each in _combinations(group, item, own)]
    for model in (each for each in as_list(study.get("models")) if isinstance(each, dict)):
        settings = with_dotted_keys(model["recipe"], "recipes.") if isinstance(model.get("recipe"), dict) else {}
        if both := next((key for key in settings if key in axes), None):
            raise ValueError(f"the grid varies {both}, but a model's own recipe sets it; remove one of them")
    if varied := [key for key, values in axes.items() if len(values) > 1]:
        listed = as_list(study.get("varied") or [])
        study["varied"] = [*listed, *(key for key in varied if key not in listed)]
    return study


def value_of(item: BaseModel, key: str) -> Any:
    """Read a grid's key from the settings of a recipe or a model. It is None where they have no such setting."""
    found: Any = item
    for place in key.split(".")[1:]:
        if isinstance(found, list):
            found = {str(number): each for number, each in enumerate(found)}
        found = dict(found).get(place) if isinstance(found, dict | BaseModel) else None
    return found


def _values(key: str, values: Any) -> list[Any]:
    group, _, setting = key.partition(".")
    if group not in _GROUPS or setting in ("", "name"):
        raise ValueError(
            f"the grid cannot vary '{key}'. Its keys are settings of recipes or models, such as recipes.lr or "
            "models.scratch.width; list seeds under seeds, and give other data a study of its own"
        )
    if not (listed := as_list(values)):
        raise ValueError(f"the grid lists no value for {key}; list some, or remove that key")
    if len(set(map(repr, listed))) < len(listed):
        raise ValueError(f"the grid lists a value of {key} twice; list each once")
    return listed


def _combinations(group: str, item: Any, axes: dict[str, list[Any]]) -> list[Any]:
    short = _GROUPS[group][0]
    if isinstance(item, BaseModel):
        item = item.model_dump()
    elif isinstance(item, str):
        item = {short: item}
    elif not isinstance(item, dict):
        return [item]
    stem = item.get("name") or ("command" if item.get("command") else None)
    stem = stem or ("" if short in axes else name_from(str(item.get(short, "grpo"))))
    made = []
    for name, values in zip(_names(str(stem), short, axes), product(*axes.values()), strict=True):
        each = deepcopy(item) | {"name": name}
        made.append(each)
        for key, value in zip(axes, values, strict=True):
            _set(each, key.split("."), deepcopy(value), f"{group}.{key}")
    return made


def _set(holder: Any, path: Sequence[str], value: Any, key: str) -> None:
    place: Any = path[0]
    if isinstance(holder, list) and place.isdecimal() and int(place) < len(holder):
        place = int(place)
    elif not isinstance(holder, dict):
        raise ValueError(f"the grid's key {key} leads to no setting at '{place}'; correct the key")
    if len(path) == 1:
        holder[place] = value
        return
    if isinstance(holder, dict) and holder.get(place) is None:
        holder[place] = {}
    _set(holder[place], path[1:], value, key)


def _names(stem: str, short: str, axes: dict[str, list[Any]]) -> list[str]:
    """Name each combination, as in grpo-lr_3e-6-samples_per_prompt_4, and more briefly where that is too long."""
    words = [re.split(r"[._]", key.removeprefix("scratch.").removeprefix("options.")) for key in axes]
    labels = [_labels(values) for values in axes.values()]
    for keys in (map("_".join, words), (w[0] if len(w) == 1 else "".join(part[:1] for part in w) for w in words)):
        parts = [
            [label if key == short else f"{key}_{label}" for label in own]
            for key, own in zip(keys, labels, strict=True)
        ]
        names = ["-".join(filter(None, [stem, *each])) for each in product(*parts)]
        if max(map(len, names)) <= LONGEST_NAME:
            return names
    return [f"{name[: LONGEST_NAME - 6]}-{number}" for number, name in enumerate(names, 1)]


def _labels(values: list[Any]) -> list[str]:
    """Write each value briefly. Where that cannot tell them apart, as with lists of stages, number them."""

    def label(value: Any) -> str:
        if isinstance(value, float) and 0 < abs(value) < 0.01:
            return re.sub(r"\.?0*e-0?", "e-", f"{value:e}")
        text = str(value).lower() if isinstance(value, bool | None) else str(value)
        return "" if isinstance(value, list | dict) else name_from(text)

    labels = list(map(label, values))
    is_clear = all(labels) and len(set(labels)) == len(labels)
    return labels if is_clear else [str(number) for number in range(1, len(values) + 1)]
