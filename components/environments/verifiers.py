"""Verifiers by name."""

from collections.abc import Callable

from rlscale.components.environments.choice import Choice
from rlscale.components.environments.code.verifier import Code
from rlscale.components.environments.custom import Custom
from rlscale.components.environments.math.verifier import Math
from rlscale.components.environments.puzzles import Puzzle
from rlscale.components.environments.text import Contains, Exact, LastNumber
from rlscale.components.environments.verifier import Verifier
from rlscale.components.errors import UserError, suggest
from rlscale.components.plugins import is_plugin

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
    """A function of the user's own is known by its source, wherever its file lies."""
    version = find_verifier(name).version
    return version if is_plugin(name) else f"{name} v{version}"
