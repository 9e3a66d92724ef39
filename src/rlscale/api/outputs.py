"""Writing a plot or a page where the user asked for it."""

from pathlib import Path

from rlscale.components.core.errors import UserError


def check_outputs(plot: str | Path | None, report: str | Path | None) -> None:
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg"):
        raise UserError(f"Cannot write a plot as {plot}. End its name in .png or .svg.")
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"Cannot write a report as {report}. End its name in .html.")


def write_output(name: str | Path, content: bytes) -> str:
    path = Path(name).expanduser().resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another place.") from None
    return str(path)
