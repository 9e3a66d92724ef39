"""The process inside a job. It starts the trainer, notes each whole checkpoint, and stops the trainer at the last.

It needs nothing of the run that submitted it, so the job keeps to its limits whatever becomes of that.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rlscale.components.core.errors import UserError
from rlscale.components.runtime.jobs.job import CHECKPOINT, Ending, Job, Save, write_whole
from rlscale.components.runtime.jobs.saves import Saves
from rlscale.components.runtime.slurm import STARTED_VARIABLE
from rlscale.components.system.devices import claim_gpus
from rlscale.components.system.fingerprints import fingerprint_of

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 1.5
_SECONDS_TO_OBEY = 2.0
# Slurm kills a job 30 seconds after it has told it to end, and a trainer may use those to save.
_SECONDS_TO_SAVE = 25.0
_SECONDS_TO_END_BY_ITSELF = 60.0


class _Program:
    """A command whose every descendant ends with it, or with this process."""

    def __init__(self, words: Sequence[str]) -> None:
        tethered = [sys.executable, "-P", "-m", "rlscale.components.system.tether", "--command", *words]
        self.process = subprocess.Popen(tethered, stdin=subprocess.PIPE, start_new_session=True)
        self._was_asked = False

    def has_open(self, folder: Path, names: Sequence[str]) -> bool:
        paths = {str(folder.resolve() / name) for name in names}
        with suppress(psutil.Error):
            processes = psutil.Process(self.process.pid).children(recursive=True)
            return any(file.path in paths and file.mode != "r" for each in processes for file in each.open_files())
        return False

    def ask_to_end(self) -> None:
        if not self._was_asked:
            self._was_asked = True
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGTERM)

    def end(self) -> None:
        if self.process.poll() is None:
            self.ask_to_end()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_OBEY)
        # Closing its input makes the tether kill whatever is left.
        self.process.communicate()


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job, self._order = job, job.order()
        # A job that was requeued goes on with its journal.
        self._journal = job.journal().model_copy(update={"ending": None, "detail": ""})
        self._journal.sizes = self._journal.sizes or self._order.sizes
        self._newest = self._journal.saves[-1].step if self._journal.saves else self._order.from_step
        self._zero = float(os.environ.pop(STARTED_VARIABLE)) - self._journal.seconds
        self._last_news = self._journal.seconds
        self._saves = Saves(Path(self._order.folder))
        self._to_merge: deque[int] = deque()
        self._trainer: _Program | None = None
        self._merger: _Program | None = None
        self._told_to_end: float | None = None

    @property
    def _seconds(self) -> float:
        return time.time() - self._zero

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._take_notice)
        os.chdir(self._order.working_folder)
        with ExitStack() as held:
            try:
                self._claim_gpus(held)
                self._journal.ending = self._supervise()
            except UserError as error:
                print(error, flush=True)
                self._journal.ending = "exited"
            finally:
                for program in filter(None, (self._trainer, self._merger)):
                    program.end()
                self._write_journal()

    def _take_notice(self, *_: object) -> None:
        self._told_to_end = self._told_to_end or self._seconds

    def _claim_gpus(self, held: ExitStack) -> None:
        while self._order.gpus_to_claim and self._job.is_wanted and not self._told_to_end:
            if (gpus := claim_gpus(self._order.gpus_to_claim, held)) is not None:
                os.environ["CUDA_VISIBLE_DEVICES"], self._journal.detail = ",".join(gpus), ""
                return
            self._journal.detail = "Its job waits for GPUs that another arm holds"
            write_whole(self._job.journal_file, self._journal.model_dump_json())
            time.sleep(1)
            self._zero = time.time()

    def _supervise(self) -> Ending:
        order, saves = self._order, self._saves
        if not self._job.is_wanted:
            return "interrupted"
        for path, fingerprint in order.files.items():
            if not Path(path).is_file() or fingerprint_of([Path(path)]) != fingerprint:
                self._journal.detail = path
                return "changed"
        self._take_stock()
        if self._newest > max(saves.by_step, default=0):
            return "lost"
        before = dict(saves.by_step)
        resumed_step = self._newest
        if self._newest < order.until_step:
            self._trainer = _Program(order.command)
        while True:
            looked = time.monotonic()
            exit_code = self._trainer.process.poll() if self._trainer else None
            saves.look()
            if exit_code is not None:
                saves.look()
            if step := saves.rewritten(before, resumed_step):
                self._journal.detail = f"step {step} again, when it should have gone on from step {resumed_step}"
                return "restarted"
            self._note_saves(has_ended_well=exit_code == 0)
            if not self._merge():
                return "unmerged"
            if ending := self._ending(exit_code):
                return ending
            self._write_journal()
            time.sleep(min(max(_SHORTEST_PAUSE, 5 * (time.monotonic() - looked)), _LONGEST_PAUSE))

    def _take_stock(self) -> None:
        """Note what an earlier start left whole, and set aside what it left half written."""
        saves, sizes = self._saves, self._journal.sizes
        saves.look()
        saves.look()
        for step in [each for each in saves.by_step if each > self._newest and not saves.is_whole(each, sizes)]:
            saves.set_aside(step, self._job.log.with_name(f"half-written-{time.time_ns()}"))
        self._note_saves(has_ended_well=False)

    def _note_saves(self, *, has_ended_well: bool) -> None:
        saves, order, journal = self._saves, self._order, self._journal
        for step, saved in saves.by_step.items():
            if step <= self._newest or self._newest >= order.until_step:
                continue
            if self._newest in saves.by_step and not order.merge:
                # The checkpoint before is surely complete by now.
                journal.sizes = journal.sizes | saves.by_step[self._newest].sizes
            if not saves.is_whole(step, journal.sizes, has_ended_well=has_ended_well):
                continue
            if self._trainer and self._trainer.has_open(Path(order.folder), list(saved.files)):
                break
            self._newest, self._last_news, journal.sizes = step, self._seconds, saved.sizes
            self._to_merge.append(step)

    def _merge(self) -> bool:
        """Merge whole checkpoints in turn, and put each in the journal once that is done. Say whether all went well."""
        while self._to_merge:
            step = self._to_merge[0]
            if self._order.merge and step in self._saves.by_step:
                place = str(Path(self._order.folder, min(self._saves.by_step[step].places)))
                self._merger = self._merger or _Program([word.replace(CHECKPOINT, place) for word in self._order.merge])
                if (exit_code := self._merger.process.poll()) is None:
                    return True
                self._merger.end()
                self._merger = None
                if exit_code and not self._told_to_end:
                    self._journal.detail = place
                    return False
                if exit_code:
                    self._to_merge.clear()
                    return True
            self._journal.saves.append(Save(step=self._to_merge.popleft(), seconds=self._seconds))
        return True

    def _ending(self, exit_code: int | None) -> Ending | None:
        """Say why the job ends now, if it does."""
        order, seconds, trainer = self._order, self._seconds, self._trainer
        is_training = trainer is not None and exit_code is None
        is_done = self._newest >= order.until_step
        is_paused = order.pause_seconds is not None and order.pause_seconds < self._last_news
        # Ending the trainer is paid for too.
        if order.seconds is not None and seconds + _SECONDS_TO_OBEY + _LONGEST_PAUSE > order.seconds:
            return "reached" if is_done and not self._to_merge else "limit"
        if not self._job.is_wanted:
            return "interrupted"
        if is_done or is_paused:
            may_finish = is_done and order.stops_itself and seconds < self._last_news + _SECONDS_TO_END_BY_ITSELF
            if is_training and may_finish:
                return None
            if trainer:
                trainer.end()
                self._trainer = None
            if self._to_merge:
                return None
            return "reached" if is_done else "paused"
        if self._told_to_end:
            if trainer and is_training and seconds < self._told_to_end + _SECONDS_TO_SAVE:
                trainer.ask_to_end()
                return None
            return "interrupted"
        if not is_training and not self._to_merge:
            self._journal.detail = str(exit_code)
            return "exited"
        return "silent" if is_training and seconds > self._last_news + order.quiet_seconds else None

    def _write_journal(self) -> None:
        self._journal.seconds = self._seconds
        write_whole(self._job.journal_file, self._journal.model_dump_json())


if __name__ == "__main__":
    Supervisor(Job(Path(sys.argv[1]), sys.argv[2], launcher="")).run()
