"""One pass over another trainer's folder: take in what is new, score it, and forecast."""

from collections.abc import Callable

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.drivers.folder.driver import FolderDriver
from rlscale.components.evaluation.measurements import find_evaluation
from rlscale.components.runtime.worker import Worker
from rlscale.components.study.scheduling.runner import StudyRun


def follow_folder(run: StudyRun, arm: Arm, log: str | None = None, new_worker: Callable[[], Worker] = Worker) -> None:
    """Bring a folder's arm up to date, and fail if it has checkpoints of which none could be scored."""
    driver = FolderDriver(run.store, run.study, arm)
    driver.log = log
    run.follow(driver, new_worker)
    trained = driver.history.checkpoints()[1:]
    has_a_score = any(find_evaluation(run.store, arm, arm.suites[0], each) for each in trained)
    if driver.steps_present and not has_a_score and not run.is_out_of_budget:
        raise UserError(f"No checkpoint in {arm.folder} could be scored. {' '.join(run.display.notes[-1:])}")
