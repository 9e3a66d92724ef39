"""The studies that come with rlscale."""

from pathlib import Path
from typing import Literal, get_args

from rlscale.components.core.errors import UserError, suggest

FOLDER = Path(__file__).parent
TEMPLATE = FOLDER / "_template.yaml"
Trainer = Literal["trl", "verl", "openrlhf", "prime-rl"]


def files_for(trainer: Trainer) -> tuple[Path, list[Path]]:
    """Return the study file that drives a trainer, and the scripts that its command names."""
    if trainer not in get_args(Trainer):
        raise UserError(f"There is no study for the trainer '{trainer}'. {suggest(trainer, get_args(Trainer))}")
    folder = FOLDER / "trainers" / trainer
    return folder / "study.yaml", sorted(folder.glob("*.py"))


def preset_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[a-z]*.yaml"))


def find_study_file(study: str | Path) -> Path:
    """A path to a study file, or a preset's name."""
    path = Path(study).expanduser()
    if str(study) in preset_names():
        return FOLDER / f"{study}.yaml"
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return path
    raise UserError(f"'{study}' is neither a study file nor a preset. {suggest(str(study), preset_names())}")
