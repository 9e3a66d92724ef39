"""Bringing an external arm's history up to date with what its trainer has saved."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.text_files import EmptyFile
from rlscale.components.drivers.driver import TrainerLog
from rlscale.components.drivers.folder.records import (
    ExternalRun,
    estimated_ledger,
    log_key,
    logged_tokens,
    read_trainer_log,
    run_key,
    trainer_log,
)
from rlscale.components.models import adapters
from rlscale.components.models.external.finding import CONFIG, Findings, Found, read_json
from rlscale.components.scaling.logs.signals import plain_settings
from rlscale.components.scaling.logs.table import NoValuesYet
from rlscale.components.storage.history import ArmHistory, Checkpoint, ExternalWeights, base_checkpoint, checkpoint_id
from rlscale.components.storage.trainer_folder import TrainerFolder
from rlscale.components.system.scratch import scratch_folder

_MOST_CONVERSIONS_SHOWN = 3
_USUAL_LOGS = ("logging.jsonl", "metrics.jsonl", "trainer_log.jsonl")
_ADAPTER_SETTINGS = ("r", "lora_alpha", "base_model_name_or_path")


@dataclass(frozen=True)
class Saved:
    step: int
    weights: ExternalWeights
    logged: list[tuple[int, str]]
    """The step and the figures of each line of training in its trainer's state. Empty once that is deleted."""

    @property
    def key(self) -> str:
        return f"{self.step} {self.weights.fingerprint} {self.weights.modified}"

    def contradicts(self, other: "Saved") -> bool:
        """Say whether two checkpoints cannot be of one run."""
        earlier, later = sorted((self, other), key=lambda each: (each.step, bool(each.logged)))
        if earlier.weights.past and later.logged:
            return _past(later.logged, earlier.step) != earlier.weights.past
        return self.step == other.step and self.weights.fingerprint != other.weights.fingerprint


class ExternalHistory:
    def __init__(self, history: ArmHistory, arm: Arm, folder: TrainerFolder, note: Callable[[str], None]) -> None:
        self._history, self._store, self._arm, self._folder, self._note = history, history.store, arm, folder, note

    def update(self, lease: str, findings: Findings, log: str | None) -> None:
        """Add the new checkpoints. Deleted ones stay, and those that the trainer went back on leave the curve."""
        self._note_what_is_left(findings)
        run, line = self._store.get(run_key(self._arm.id), ExternalRun), self._history.checkpoints()
        known = {each.step: Saved(each.step, each.external, []) for each in line if each.external}
        kept = self._with_found(known, findings, run.abandoned)
        if abandoned := [each for step, each in known.items() if step not in kept or kept[step].contradicts(each)]:
            run = run.model_copy(update={"abandoned": [*run.abandoned, *(each.key for each in abandoned)]})
            self._store.update(run_key(run.id), ExternalRun, lambda _: run)
            steps = ", ".join(str(each.step) for each in abandoned)
            self._note(f"The trainer has gone back and trained again, so its earlier steps {steps} leave the curve.")
        saved = [kept[step] for step in sorted(kept)]
        ledgers = self._ledgers(run, saved, self.stored_log(saved, findings, log))
        stored = {each.step: each.ledger for each in line}
        # MLflow cannot take a point back, and gives an arm with a new first checkpoint a new run.
        is_rewritten = abandoned or any(stored.get(each.steps, each) != each for each in ledgers)
        is_sound = line and line[0].evaluated and not is_rewritten
        new = [line[0] if is_sound else base_checkpoint(checkpoint_id(0), self._arm.start_id)]
        following = {each.parent: each for each in line}
        for each, ledger in zip(saved, ledgers, strict=True):
            old = following.get(new[-1].id)
            is_same = old and (old.external, old.ledger) == (each.weights, ledger)
            new.append(old if old and is_same else self.checkpoint(each, ledger, new[-1]))
        if [each.id for each in new] != [each.id for each in line]:
            self._history.replace(lease, new)

    def _note_what_is_left(self, findings: Findings) -> None:
        if unfinished := ", ".join(findings.unfinished):
            self._note(f"Left for next time, since the trainer has not finished writing: {unfinished}.")
        for sentence in findings.unreadable[:_MOST_CONVERSIONS_SHOWN]:
            self._note(sentence)
        if (more := len(findings.unreadable) - _MOST_CONVERSIONS_SHOWN) > 0:
            self._note(f"{more} more need converting in the same way.")

    def _with_found(self, known: dict[int, Saved], findings: Findings, abandoned: list[str]) -> dict[int, Saved]:
        kept, read = dict(known), []
        # A known checkpoint is read again only to compare its log with that of an earlier one that has changed.
        for found in dropwhile(lambda each: self._is_unchanged(each, known.get(each.step)), findings.whole):
            with suppress(FileNotFoundError):
                read.append(self.read(found))
        for new in sorted(read, key=lambda each: each.weights.modified):
            at_odds = [each for each in kept.values() if new.contradicts(each)]
            if new.key in abandoned or any(each.weights.modified > new.weights.modified for each in at_odds):
                continue
            first = min((each.step for each in at_odds), default=float("inf"))
            kept = {step: each for step, each in kept.items() if step < first} | {new.step: new}
        return kept

    def _modified(self, found: Found) -> float:
        return max(self._folder.files[path].modified for path in found.files.values())

    def _is_unchanged(self, found: Found, known: Saved | None) -> bool:
        return bool(known and known.weights.files == found.files and known.weights.modified == self._modified(found))

    def read(self, found: Found) -> Saved:
        state: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            state = read_json(self._folder, found.state) if found.state else {}
        lines = [each for each in state.get("log_history") or [] if isinstance(each, dict) and "loss" in each]
        logged = [(each.get("step", 0), repr([each["loss"], each.get("reward")])) for each in lines]
        weights = ExternalWeights(
            place=found.place,
            files=found.files,
            fingerprint=self._folder.fingerprint(list(found.files.values())),
            modified=self._modified(found),
            past=_past(logged, found.step),
            tokens=tokens if isinstance(tokens := state.get("num_input_tokens_seen"), int) else 0,
        )
        return Saved(found.step, weights, logged)

    def stored_log(self, saved: list[Saved], findings: Findings, named: str | None) -> TrainerLog:
        """Read the log that was named, or else the newest checkpoint's state, or a log with one of the usual names."""
        log = trainer_log(self._store, self._arm)
        newest = next((found for found in findings.whole if saved and found.step == saved[-1].step), None)
        # In a folder of several runs, a log beside the checkpoints could be any one's.
        beside = () if self._folder.pattern else _USUAL_LOGS
        usual = (newest and newest.state) or next((name for name in beside if name in self._folder.files), None)
        if named:
            try:
                log = read_trainer_log(Path(named))
            except NoValuesYet as error:
                self._note(f"The trainer's log is not used. {error}")
        elif usual:
            with scratch_folder() as scratch:
                try:
                    self._folder.fetch(usual, path := scratch / usual.rpartition("/")[2])
                    log = read_trainer_log(path)
                except (NoValuesYet, EmptyFile):
                    pass
                except UserError as error:
                    self._note(
                        f"The trainer's log is not used. {str(error).replace(str(scratch), self._folder.address)}"
                    )
        if newest and newest.is_adapter:
            adapter = plain_settings({f"adapter.{name}": newest.config.get(name) for name in _ADAPTER_SETTINGS})
            log = log.model_copy(update={"settings": log.settings | adapter})
        return self._store.update(log_key(self._arm.id), TrainerLog, lambda _: log)

    def _ledgers(self, run: ExternalRun, saved: list[Saved], log: TrainerLog) -> list[Ledger]:
        counts = [each.weights.tokens or logged_tokens(log, each.step) for each in saved]
        if not all(later > earlier for earlier, later in zip([0, *counts], counts, strict=False)):
            return [Ledger(steps=each.step) for each in saved]
        shape = self._arm.model.shape
        return [
            estimated_ledger(shape, run.batch, log, each.step, tokens, lora=adapters.CONFIG in each.weights.files)
            for each, tokens in zip(saved, counts, strict=True)
        ]

    def checkpoint(self, saved: Saved, ledger: Ledger, parent: Checkpoint) -> Checkpoint:
        # An adapter, or weights with no config, mean nothing without the model that they belong to.
        base = None if CONFIG in saved.weights.files else self._arm.start_id
        own = {"parent": parent.id, "time": time.time(), "ledger": ledger, "external": saved.weights}
        weights_id = content_id(["external", base, saved.weights.fingerprint])
        return base_checkpoint(checkpoint_id(saved.step), weights_id).model_copy(update=own)


def _past(logged: list[tuple[int, str]], step: int) -> str:
    so_far = [line for line in logged if line[0] <= step]
    return content_id(so_far) if so_far else ""
