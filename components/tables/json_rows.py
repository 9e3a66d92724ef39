"""JSON Lines, a JSON array, or JSON objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlscale.components.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")
_OPENS_A_BLOCK = re.compile(r"\[|\{[ \t]*\n")


def json_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it (or its array) starts."""
    decoder = json.JSONDecoder(strict=False)
    position, line, counted = 0, 1, 0
    while (position := _skip_blanks(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "too large or too deep"
            # In JSON Lines a row that is cut short is noticed only on the next line.
            spans_lines = isinstance(error, json.JSONDecodeError) and _OPENS_A_BLOCK.match(text, counted)
            where = getattr(error, "lineno", line) if spans_lines else line
            raise UserError(f"{path}, line {where}: not valid JSON ({reason}). Correct or remove that line.") from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise UserError(f"{path}, line {line}: a row is not a JSON object. Write rows as {{...}}.")
            yield line, row


def _skip_blanks(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position
