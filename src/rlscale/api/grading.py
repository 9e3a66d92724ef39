"""Grading responses outside a study."""

from pathlib import Path

from pydantic import ValidationError

from rlscale.components.core.errors import UserError
from rlscale.components.core.plugins import anchor_plugin, is_plugin
from rlscale.components.core.settings.fields import explain
from rlscale.components.core.settings.schema import Grading
from rlscale.components.data.responses import Graded, grade_file
from rlscale.components.verifiers.pool import limits_of


def grade(
    file: str | Path,
    verifier: str,
    *,
    seconds: float = 10.0,
    workers: int | None = None,
    correct_from: float = 1.0,
    sandbox: bool = True,
) -> Graded:
    """Grade each row's `response` with the code that training uses."""
    try:
        settings = Grading(seconds=seconds, workers=workers, sandbox=sandbox)
    except ValidationError as error:
        raise UserError(explain(error, Grading)) from error
    name = anchor_plugin(verifier, Path.cwd()) if is_plugin(verifier) else verifier
    return grade_file(Path(file).expanduser(), name, limits_of(settings), settings.workers, correct_from)
