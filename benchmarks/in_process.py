"""Running a study as the tests do, in this process, which on a tiny model is several times as fast as the flows."""

import io
import sys
from contextlib import redirect_stderr
from pathlib import Path

import torch

from rlscale.components.core.settings.schema import Study
from rlscale.components.storage.store import store_at
from rlscale.components.study.scheduling.runner import StudyRun


def run_here(study: Study, folder: Path) -> StudyRun:
    """Run a study in a store that has no other studies beside it, whose runs its forecasts could lean on."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import run_of

    torch.set_num_threads(1)
    with redirect_stderr(io.StringIO()):
        return run_of(store_at(str(folder / "alone")), study)
