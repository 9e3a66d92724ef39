"""From a study file and overrides to a validated Study."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlscale.components.config.explain import explain
from rlscale.components.config.overrides import apply_override
from rlscale.components.config.schema import STUDY_FORMAT, Study, name_from
from rlscale.components.config.yaml_text import parse_yaml
from rlscale.components.errors import UserError
from rlscale.components.plugins import anchor_plugin, is_plugin
from rlscale.components.text_files import read_text

MAX_STUDY_BYTES = 1_000_000
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_PLUGIN_KEYS = ("verifier", "strict_verifier", "advantage", "objective")


def load_study_file(path: Path, overrides: Sequence[str] = ()) -> Study:
    """Paths in the file are relative to it; paths in overrides, to the working folder."""
    raw = parse_yaml(read_text(path, MAX_STUDY_BYTES), str(path))
    if not isinstance(raw, dict):
        raise UserError(f"{path} is not a study: it holds no keys. `rlscale init` writes an example.")
    if isinstance(raw.get("format"), int) and raw["format"] > STUDY_FORMAT:
        raise UserError(
            f"{path} has format {raw['format']}, and this rlscale reads up to {STUDY_FORMAT}. Upgrade rlscale."
        )
    raw.setdefault("name", name_from(path.stem))
    _anchor_paths(raw, path.resolve().parent)
    for override in overrides:
        apply_override(raw, override)
    _anchor_paths(raw, Path.cwd())
    try:
        return Study.model_validate(raw)
    except ValidationError as error:
        raise UserError(f"{path.name}: {explain(error, Study)}") from error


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

    for holder, key in _sources(raw, "models"):
        if holder[key] != "scratch":
            anchor(holder, key, lambda path: (path / "config.json").is_file())
    suites = [holder[key] for holder, key in _items(raw, "suites") if isinstance(holder[key], dict)]
    for holder, key in [*_sources(raw, "environments"), *(s for x in suites for s in _sources(x, "data"))]:
        anchor(holder, key, lambda path: path.suffix.lower() in DATA_SUFFIXES or path.is_file())
    for holder, key in (item for group in ("environments", "suites", "recipes") for item in _items(raw, group)):
        for name in _PLUGIN_KEYS:
            if isinstance(item := holder[key], dict) and is_plugin(str(item.get(name))):
                item[name] = anchor_plugin(item[name], folder)
    if isinstance(probes := raw.get("probes"), dict) and probes.get("text", "traces") != "traces":
        anchor(probes, "text", lambda _: True)
    if "store" in raw:
        anchor(raw, "store", lambda _: True)


def _items(parent: dict[str, Any], key: str) -> list[tuple[Any, str | int]]:
    """Where each item is held, for a key that takes one item or a list."""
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
