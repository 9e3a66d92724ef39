"""Reading what earlier releases stored. Nothing else knows how an old store differs from a new one.

A record is upgraded in memory each time that it is read, after its checksum has been checked. Reading rewrites nothing.
Whatever is written has today's format, which an earlier release refuses before it looks inside.
"""

from collections.abc import Callable
from typing import Any, get_origin

from pydantic import BaseModel

from rlscale.components.core.settings.fields import model_in

STORE_FORMAT = 3

Json = dict[str, Any]
Upgrade = Callable[[Json], Json]


# Records


def _ledger_with_resources(old: Json) -> Json:
    """What tools and judges used had a field each."""
    names = ("tool_seconds", "judge_calls", "judge_input_tokens", "judge_output_tokens", "judge_money")
    resources = {name: old.pop(name) for name in names if name in old}
    return {"resources": resources, **old}


_UPGRADES: dict[int, dict[str, Upgrade]] = {
    3: {"Ledger": _ledger_with_resources},
}
"""For each format, how the kinds that it changed are brought up from the format before, by their classes' names."""


def upgrade(record: Json, kind: type[BaseModel], written_in: int) -> Json:
    """Bring a record's JSON, and that of every record inside it, from the format that it was written in to today's."""
    for changed_in, upgrades in _UPGRADES.items():
        if written_in < changed_in:
            record = _upgraded(record, kind, upgrades)
    return record


def _upgraded(value: Any, annotation: Any, upgrades: dict[str, Upgrade]) -> Any:
    kind = model_in(annotation)
    if kind is None or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_upgraded(each, kind, upgrades) for each in value]
    if get_origin(annotation) is dict:
        return {key: _upgraded(each, kind, upgrades) for key, each in value.items()}
    fields = dict(value)
    if kind.__name__ in upgrades:
        fields = upgrades[kind.__name__](fields)
    for name, field in kind.model_fields.items():
        if name in fields:
            fields[name] = _upgraded(fields[name], field.annotation, upgrades)
    return fields
