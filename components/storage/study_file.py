"""Reading a study file and applying `--set` overrides to it."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.hashing import content_id
from rlscale.components.core.plugins import anchor_plugin, is_plugin
from rlscale.components.core.rows import with_dotted_keys
from rlscale.components.core.settings.fields import explain, name_from
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import (
    STUDY_FORMAT,
    Environment,
    Model,
    Study,
    Suite,
    usual_grading,
)
from rlscale.components.core.settings.spending import BUDGET_UNITS
from rlscale.components.core.settings.tools import ToolUse
from rlscale.components.core.text_files import read_text
from rlscale.components.storage.migration import upgrade

_TEXT_KEYS = ("prompt", "system", "revision", "force", "rubric")
_ITEM_KEYS = {key for item in (Model, Environment, Recipe, Suite) for key in item.model_fields}
# Studies from before these keys may have an item with such a name, which an override must still find.
_ITEM_KEYS -= {*ToolUse.model_fields, "command", "merge"}
_SERIES = ("first", "factor", "count")
_OTHER_FORM_OF_TIERS = {"budgets": _SERIES, **dict.fromkeys(_SERIES, ("budgets",))}
MAX_STUDY_BYTES = 1_000_000
_MOST_VALUES = 100_000
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".arrow", ".gz", ".bz2", ".zst", ".xlsx")
_PLUGIN_KEYS: tuple[str, ...] = ("verifier", "rewards", "strict_verifier", "reader", "advantage", "objective")
_PLUGIN_KEYS += ("recipes.advantage", "recipes.objective", "tools", "environment_factory")


class _DatesAsText(SafeConstructor):
    """A study may be named after a day, and no setting is a date."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str, origin: str) -> Any:
    """Read YAML 1.2, in which 1e-5 is a number and `no` is a word. `origin` names the text in an error."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    try:
        return _unshared(yaml.load(text), [_MOST_VALUES])
    except MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Correct the YAML there."
        if "\N{NO-BREAK SPACE}" in text:
            hint = "The text has no-break spaces, as when it is copied from a web page. Replace them with spaces."
        raise UserError(f"{origin}{where}: {str(error.problem)[:200]}. {hint}") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{origin} is not usable YAML: {first_line(error)[:200]}. Correct it and try again.") from error


def as_yaml(value: Any) -> str:
    text = io.StringIO()
    YAML().dump(value, text)
    return text.getvalue()


def _unshared(value: Any, allowance: list[int]) -> Any:
    """Copy a value so that YAML aliases become separate objects, and an override changes one place only."""
    allowance[0] -= 1
    if allowance[0] < 0:
        raise ValueError("its aliases expand to too many values")
    if isinstance(value, Mapping):
        return {str(key): _unshared(item, allowance) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_unshared(item, allowance) for item in value]
    # A study that is written in Python may hold paths, and NumPy's arrays and numbers.
    if isinstance(value, Path):
        return str(value.expanduser().absolute())
    return value.tolist() if hasattr(value, "tolist") else value


def apply_override(study: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path):
        raise UserError(f"--set {override} is not key=value. Write it like --set recipes.lr=1e-5.")
    as_typed = path[-1] in _TEXT_KEYS and text != "null" and text[:1] not in ("'", '"')
    value = text if as_typed else parse_yaml(text, f"--set {key}")
    if path[0] == "tiers" and len(path) == 2 and isinstance(study.get("tiers"), dict):
        # Tiers are given either as budgets or as a series, so setting one form drops the other.
        for name in _OTHER_FORM_OF_TIERS.get(path[1], ()):
            study["tiers"].pop(name, None)
    if path[0] == "budget" and path[-1] in BUDGET_UNITS and isinstance(study.get("budget"), dict):
        study["budget"] = {name: each for name, each in study["budget"].items() if name not in BUDGET_UNITS}
    if isinstance(study.get("grid"), dict):
        # One value for a key that the grid varies takes the place of its list.
        study["grid"] = {name: each for name, each in with_dotted_keys(study["grid"]).items() if name != ".".join(path)}
    if path[0] == "grid" and len(path) > 1:
        path = ["grid", ".".join(path[1:])]
    _assign(study, path, value, key)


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
        elif path[0] == "openenv" and isinstance(node[path[0]], str):
            node[path[0]] = {"url": node[path[0]]}
        if path[0] in ("models", "environments", "recipes", "suites") and isinstance(node[path[0]], dict | str):
            node[path[0]] = [node[path[0]]]
        _assign(node[path[0]], path[1:], value, key)


def _assign_in_list(items: list[Any], path: list[str], value: Any, key: str) -> None:
    """The next part picks an item by name or position; any other word is a key of every item."""
    short = "algorithm" if key.startswith("recipes") else "name" if ".verifier." in key else "source"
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


def load_study_file(path: Path, overrides: Sequence[str] = ()) -> Study:
    """Read and validate a study. Its paths are relative to the file, and an override's to the working folder."""
    return _validated(as_written(path, overrides), path.name)


def as_written(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return a study file's own keys, with its overrides and absolute paths, but with no default filled in."""
    raw = parse_yaml(read_text(path, MAX_STUDY_BYTES), str(path))
    if not isinstance(raw, dict):
        raise UserError(f"{path} is not a study: it holds no keys. `rlscale init` writes an example.")
    raw = _upgraded(raw, str(path))
    raw.setdefault("name", name_from(path.stem))
    _anchor_paths(raw, path.resolve().parent)
    return _overridden(raw, overrides)


def study_from_keys(keys: Mapping[str, Any], overrides: Sequence[str] = ()) -> Study:
    """Validate a dict with the keys of a study file. Its paths are relative to the working folder."""
    try:
        raw = _unshared(keys, [_MOST_VALUES])
    except (ValueError, RecursionError):
        raise UserError(f"The study holds itself, or over {_MOST_VALUES:,} values. Keep data in a file.") from None
    raw = _overridden(_upgraded(raw, "The study"), overrides)
    study = _validated({"name": "study"} | raw, "The study")
    if "name" in raw:
        return study
    # More recipes, seeds or tiers then go on in the same store, and another task gets its own.
    task = study.model_dump(mode="json", include={"models", "environments"}, exclude_defaults=True)
    return _validated(raw | {"name": f"study-{content_id(task)[:8]}"}, "The study")


def _upgraded(raw: dict[str, Any], origin: str) -> dict[str, Any]:
    if isinstance(raw.get("format"), int) and raw["format"] > STUDY_FORMAT:
        raise UserError(
            f"{origin} has format {raw['format']}, and this rlscale reads up to {STUDY_FORMAT}. Upgrade rlscale."
        )
    # MLflow holds each study with every setting written out, some of which are no more.
    return dict(upgrade(raw, Study, written_in=2))


def read_study(written: str, overrides: Sequence[str] = ()) -> Study:
    """Read the text that a deployment holds of a study file, and change it as `--set` would change the file."""
    raw = parse_yaml(written, "The parameter study")
    if not isinstance(raw, dict):
        raise UserError("The parameter study holds no keys. Give it the text of a study file.")
    if not overrides:
        return _validated(raw, "The parameter study")
    return _validated(_overridden(raw, overrides), "The overrides")


def _overridden(raw: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        apply_override(raw, override)
    _anchor_paths(raw, Path.cwd())
    return raw


def _validated(raw: dict[str, Any], origin: str) -> Study:
    try:
        study = Study.model_validate(deepcopy(raw))
    except ValidationError as error:
        raise UserError(f"{origin}: {explain(error, Study)}") from error
    for judge in study.grading.judges if study.budget and study.budget.money else []:
        if judge.url and not judge.model_fields_set & {"input_price", "output_price"}:
            raise UserError(
                f"{origin}: budget.money cannot count the judge '{judge.name}', which has no price. "
                "Set its input_price and output_price, to 0 if it is free."
            )
    return study


def sets_name(path: Path, overrides: Sequence[str]) -> bool:
    """Say whether a study was given its name, as opposed to taking it from its file."""
    written = parse_yaml(read_text(path, MAX_STUDY_BYTES), str(path))
    return "name" in written or any(each.partition("=")[0].strip() == "name" for each in overrides)


def _anchor_paths(raw: dict[str, Any], folder: Path) -> None:
    """Make local paths absolute, which is also how later code tells them from hub names."""

    def anchor(holder: Any, key: str | int, is_local: Callable[[Path], bool]) -> None:
        text = holder[key]
        if isinstance(text, str) and is_plugin(text):
            holder[key] = anchor_plugin(text, folder)
        elif isinstance(text, str) and text and "://" not in text:
            path = folder / Path(text).expanduser()
            if text.startswith((".", "~", "/")) or is_local(path):
                holder[key] = str(path.resolve())

    grid = with_dotted_keys(raw["grid"]) if isinstance(raw.get("grid"), dict) else {}
    if grid:
        raw["grid"] = grid
    for holder, key in [*_sources(raw, "models"), *_items(grid, "models.source")]:
        if holder[key] != "scratch":
            anchor(holder, key, lambda path: any((path / f"{kind}config.json").is_file() for kind in ("", "adapter_")))
    suites = [holder[key] for holder, key in _items(raw, "suites") if isinstance(holder[key], dict)]
    for holder, key in [*_sources(raw, "environments"), *(s for x in suites for s in _sources(x, "data"))]:
        # A folder that happens to be called gsm8k or math does not take the place of that data set.
        if not usual_grading(holder[key], None) or Path(folder, str(holder[key])).is_file():
            anchor(holder, key, lambda path: path.suffix.lower() in DATA_SUFFIXES or path.exists())
    groups = [holder[key] for group in ("environments", "suites", "recipes") for holder, key in _items(raw, group)]
    groups += [holder[key].get("recipe") for holder, key in _items(raw, "models") if isinstance(holder[key], dict)]
    for item in [*groups, grid, *(suite.get("data") for suite in suites)]:
        for holder, key in (each for name in _PLUGIN_KEYS if isinstance(item, dict) for each in _items(item, name)):
            holder, key = (holder[key], "name") if isinstance(holder[key], dict) else (holder, key)
            if is_plugin(reference := str(holder.get(key) if isinstance(holder, dict) else holder[key])):
                holder[key] = anchor_plugin(reference, folder)
    if isinstance(probes := raw.get("probes"), dict) and probes.get("text", "traces") != "traces":
        anchor(probes, "text", lambda _: True)
    for holder, key in _items(raw["grading"], "judges") if isinstance(raw.get("grading"), dict) else []:
        if isinstance(holder[key], dict) and "reward_model" in holder[key]:
            anchor(holder[key], "reward_model", lambda path: (path / "config.json").is_file())
    for recipe in (holder[key] for holder, key in _items(raw, "recipes")):
        if isinstance(recipe, dict) and (recipe.get("command") or "recipes.command" in grid):
            recipe.setdefault("working_folder", ".")
            anchor(recipe, "working_folder", lambda _: True)
    if isinstance(raw.get("hardware"), dict) and "work_folder" in raw["hardware"]:
        anchor(raw["hardware"], "work_folder", lambda _: True)
    if "store" in raw:
        anchor(raw, "store", lambda _: True)


def _items(parent: dict[str, Any], key: str) -> list[tuple[Any, str | int]]:
    """Return the container and position of each item, for a key that takes one item or a list."""
    value = parent.get(key)
    if isinstance(value, list):
        return [(value, index) for index in range(len(value))]
    return [] if value is None else [(parent, key)]


def _sources(parent: dict[str, Any], key: str) -> Iterator[tuple[Any, str | int]]:
    for holder, position in _items(parent, key):
        item = holder[position]
        if not isinstance(item, dict):
            yield holder, position
        elif "source" in item:
            yield item, "source"
