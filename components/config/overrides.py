"""`--set key=value`: dotted changes to a study before it is validated."""

from copy import deepcopy
from typing import Any

from rlscale.components.config.recipe import Recipe
from rlscale.components.config.schema import Environment, Model, Suite, name_from
from rlscale.components.config.yaml_text import parse_yaml
from rlscale.components.errors import UserError

_TEXT_KEYS = ("prompt", "system", "revision", "force")
_ITEM_KEYS = {key for item in (Model, Environment, Recipe, Suite) for key in item.model_fields}
_SERIES = ("first", "factor", "count")


def apply_override(study: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path):
        raise UserError(f"--set {override} is not key=value. Write it like --set recipes.lr=1e-5.")
    as_typed = path[-1] in _TEXT_KEYS and text != "null" and text[:1] not in ("'", '"')
    value = text if as_typed else parse_yaml(text, f"--set {key}")
    _drop_other_tier_form(study, path)
    _assign(study, path, value, key)


def _drop_other_tier_form(study: dict[str, Any], path: list[str]) -> None:
    tiers = study.get("tiers")
    if path[0] == "tiers" and len(path) == 2 and isinstance(tiers, dict):
        replaced = _SERIES if path[1] == "budgets" else ("budgets",) if path[1] in _SERIES else ()
        for name in replaced:
            tiers.pop(name, None)


def _assign(node: Any, path: list[str], value: Any, key: str) -> None:
    if isinstance(node, list):
        _assign_in_list(node, path, value, key)
    elif not isinstance(node, dict):
        raise UserError(f"--set {key}: '{path[0]}' is inside a plain value. Set that value itself.")
    elif len(path) == 1:
        node[path[0]] = deepcopy(value)
    else:
        if node.get(path[0]) is None:
            node[path[0]] = {}
        elif path[0] in ("models", "environments", "data") and isinstance(node[path[0]], str):
            node[path[0]] = {"source": node[path[0]]}
        if path[0] in ("models", "environments", "recipes", "suites") and isinstance(node[path[0]], dict | str):
            node[path[0]] = [node[path[0]]]
        _assign(node[path[0]], path[1:], value, key)


def _assign_in_list(items: list[Any], path: list[str], value: Any, key: str) -> None:
    """The next part picks an item by name or position; any other word is a key of every item."""
    short = "algorithm" if key.startswith("recipes") else "source"
    items[:] = [{short: item} if isinstance(item, str) else item for item in items]
    picked = _pick(items, path, key)
    if picked is None:
        for item in items:
            _assign(item, path, value, key)
    elif picked[1]:
        _assign(items[picked[0]], picked[1], value, key)
    else:
        items[picked[0]] = value


def _pick(items: list[Any], path: list[str], key: str) -> tuple[int, list[str]] | None:
    for index, item in enumerate(items):
        if isinstance(item, dict) and path[0] not in _ITEM_KEYS:
            name = str(item.get("name") or item.get("algorithm") or name_from(str(item.get("source", "")))).split(".")
            if len(path) > len(name) and path[: len(name)] == name:
                return index, path[len(name) :]
    if not path[0].isdecimal():
        return None
    index = int(path[0])
    if index > len(items):
        raise UserError(f"--set {key}: the list has {len(items)} items. Use a position from 0 to {len(items)}.")
    if index == len(items):
        items.append({})
    return index, path[1:]
