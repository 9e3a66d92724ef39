"""Verifiers by name."""

from collections.abc import Callable

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.settings.grading import is_judge
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.verifiers.code.programs import Code
from rlscale.components.verifiers.custom import OwnReward, load_custom
from rlscale.components.verifiers.judging.judged import Judged
from rlscale.components.verifiers.matching import Choice, Contains, Exact, Format, LastNumber, ThinkFormat
from rlscale.components.verifiers.math.answers import Math
from rlscale.components.verifiers.puzzles import Puzzle
from rlscale.components.verifiers.verifier import Limits, Verifier

_VERIFIERS: dict[str, Callable[[], Verifier]] = {
    "math": Math,
    "code": Code,
    "code:visible": lambda: Code(visible_only=True),
    "puzzle": Puzzle,
    "choice": Choice,
    "last_number": LastNumber,
    "exact": Exact,
    "contains": Contains,
    "format": Format,
    "format:think": ThinkFormat,
    OWN_REWARD: OwnReward,
    "judge": Judged,
}


def find_verifier(name: str) -> Verifier:
    if is_plugin(name):
        return load_custom(name)
    if is_judge(name):
        return Judged()
    if name not in _VERIFIERS:
        raise UserError(
            f"There is no verifier '{name}'. {suggest(name, _VERIFIERS)} Name your own as FILE.py:FUNCTION."
        )
    return _VERIFIERS[name]()


def verifier_identity(name: str, limits: Limits | None = None) -> str:
    """Identify a verifier and its version. The user's own is known by its source, wherever the file lies.

    Limits decide what a program earns, so those given are part of the identity of a verifier that runs programs.
    """
    return _identity(name, find_verifier(name).version, limits)


def former_identities(name: str, limits: Limits | None = None) -> list[str]:
    """Return the identities that a verifier had in earlier releases, newest first."""
    # Limits were no part of the identity of version 1.
    return [_identity(name, each, None if each == "1" else limits) for each in find_verifier(name).former_versions]


def _identity(name: str, version: str, limits: Limits | None) -> str:
    identity = version if is_plugin(name) else f"{name} v{version}"
    if limits and find_verifier(name).runs_programs:
        return f"{identity}, {limits.seconds:.12g} s, {limits.memory_mb} MB"
    return identity
