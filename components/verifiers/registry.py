"""Verifiers by name."""

from collections.abc import Callable

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.plugins import is_plugin
from rlscale.components.verifiers.code.programs import Code
from rlscale.components.verifiers.custom import Custom
from rlscale.components.verifiers.matching import Contains, Exact, LastNumber
from rlscale.components.verifiers.math.answers import Math
from rlscale.components.verifiers.multiple_choice import Choice
from rlscale.components.verifiers.puzzles import Puzzle
from rlscale.components.verifiers.verifier import Verifier

_VERIFIERS: dict[str, Callable[[], Verifier]] = {
    "math": Math,
    "code": Code,
    "code:visible": lambda: Code(visible_only=True),
    "puzzle": Puzzle,
    "choice": Choice,
    "last_number": LastNumber,
    "exact": Exact,
    "contains": Contains,
}


def find_verifier(name: str) -> Verifier:
    if is_plugin(name):
        return Custom(name)
    if name not in _VERIFIERS:
        raise UserError(
            f"There is no verifier '{name}'. {suggest(name, _VERIFIERS)} Name your own as FILE.py:FUNCTION."
        )
    return _VERIFIERS[name]()


def verifier_identity(name: str) -> str:
    """Identify a verifier and its version. The user's own is known by its source, wherever the file lies."""
    version = find_verifier(name).version
    return version if is_plugin(name) else f"{name} v{version}"
