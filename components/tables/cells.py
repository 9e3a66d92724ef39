"""Cells that hold more than text."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any


def structured(cell: Any) -> Any:
    """A list or mapping that a flat file saved as JSON or as Python text. Anything else comes back as it is."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
                return read(cell.strip())
    return cell
