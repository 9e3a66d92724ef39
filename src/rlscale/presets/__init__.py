"""The studies that come with rlscale."""

from pathlib import Path

from rlscale.components.core.errors import UserError, suggest

FOLDER = Path(__file__).parent
TEMPLATE = FOLDER / "_template.yaml"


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
