"""What the worker does. It keeps the last weights in memory, so that a ladder loads its model once."""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.grading.failures import FailureWatch
from rlscale.components.environments.grading.pool import GradingPool, limits_of
from rlscale.components.environments.rollouts import Roller
from rlscale.components.errors import ArmStopped
from rlscale.components.evaluation.evaluate import evaluate
from rlscale.components.hashing import content_id
from rlscale.components.models.locking import base_folder, load_tokenizer
from rlscale.components.models.policy import Policy
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.sampling.interface import Request
from rlscale.components.storage.arms import ArmHistory, Checkpoint, StepRecord, checkpoint_id
from rlscale.components.storage.store import Store, store_at
from rlscale.components.study.screening import rows_to_train_on
from rlscale.components.training.ledger import Ledger
from rlscale.components.training.schedule import next_grid_step
from rlscale.components.training.trainer import Trainer
from rlscale.components.training.update import Updater
from rlscale.components.worker.protocol import Command, Evaluate, Progress, Train

_SECONDS_BETWEEN_NOTES = 1.0


@dataclass
class _Loaded:
    checkpoint: tuple[str, str]
    """The arm's id and the checkpoint's."""
    policy: Policy
    sampler: TorchSampler
    roller: Roller
    trainer: Trainer | None = None


class Service:
    def __init__(self, on_progress: Callable[[Progress], None]) -> None:
        self._on_progress = on_progress
        self._loaded: _Loaded | None = None
        self._pool: GradingPool | None = None
        self._device = torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self._device)

    def serve(self, command: Command) -> None:
        history = ArmHistory(store_at(command.store), command.arm.id)
        try:
            if isinstance(command, Train):
                self._train(command, history)
            else:
                self._evaluate(command, history)
        except BaseException:
            # The weights may be part of the way to a checkpoint that was never stored.
            self._loaded = None
            raise

    def _evaluate(self, command: Evaluate, history: ArmHistory) -> None:
        checkpoint = history.checkpoint(command.checkpoint)
        evaluate(
            history.store,
            command.arm,
            command.suite,
            checkpoint.weights_id,
            self._load(command, history.store, checkpoint).roller,
            command.hardware.sampling_batch,
            lambda done, total: self._on_progress(Progress(done=done, total=total)),
        )

    def _train(self, command: Train, history: ArmHistory) -> None:
        parent = history.checkpoints()[-1]
        if parent.ledger.spent(command.unit) >= command.budget:
            return
        loaded = self._load(command, history.store, parent)
        trainer = loaded.trainer = loaded.trainer or self._resume(command, history.store, loaded, parent)
        grid_step = next_grid_step(command.checkpoints, parent.step)
        deadline = time.monotonic() + 60 * command.checkpoints.every_minutes
        steps: list[StepRecord] = []
        unsaved, next_note, evaluated = Ledger(), 0.0, False
        while not (evaluated or (steps and time.monotonic() >= deadline)):
            steps.append(trainer.step())
            loaded.sampler.weights_version = trainer.ledger.steps
            unsaved += steps[-1].cost
            if time.monotonic() >= next_note:
                history.note_unsaved(command.lease, unsaved)
                next_note = time.monotonic() + _SECONDS_BETWEEN_NOTES
            self._on_progress(_progress(command, trainer.ledger, unsaved, steps[-1]))
            evaluated = trainer.ledger.steps >= grid_step or trainer.ledger.spent(command.unit) >= command.budget
        _require_usable(command, history.store, loaded)
        checkpoint = _save(command, history, loaded.policy, trainer, parent, steps, evaluated)
        history.commit(command.lease, checkpoint)
        loaded.checkpoint = (command.arm.id, checkpoint.id)
        history.prune(command.lease, command.checkpoints.keep_states)

    def _load(self, command: Command, store: Store, checkpoint: Checkpoint) -> _Loaded:
        arm = command.arm
        if self._loaded is None or self._loaded.checkpoint != (arm.id, checkpoint.id):
            self._loaded = None
            gc.collect()
            folder = store.open_files(checkpoint.weights) if checkpoint.weights else base_folder(store, arm.model)
            policy = Policy.load(folder, arm.precision, self._device)
            sampler = TorchSampler(policy, arm.model.end_tokens, command.hardware.sampling_batch)
            sampler.weights_version = checkpoint.step
            if not sampler.uses_cache:
                warning = f"{arm.model_name} is sampled without a KV cache, which is right but many times slower."
                self._on_progress(Progress(done=0, total=1, warning=warning))
            self._pool = self._pool or GradingPool(limits_of(command.grading), command.grading.workers)
            watch = FailureWatch(command.grading.max_failure_share)
            roller = Roller(sampler, load_tokenizer(store, arm.model), self._pool, watch)
            self._loaded = _Loaded((arm.id, checkpoint.id), policy, sampler, roller)
        return self._loaded

    def _resume(self, command: Train, store: Store, loaded: _Loaded, checkpoint: Checkpoint) -> Trainer:
        arm = command.arm
        reference = None
        if arm.recipe.kl > 0:
            reference = Policy.load(base_folder(store, arm.model), arm.precision, self._device)
        updater = Updater(loaded.policy, reference, arm.recipe, command.hardware.micro_batch_tokens)
        if checkpoint.optimizer:
            updater.load_state(store.open_files(checkpoint.optimizer))
        tables = [ProblemTable(store, environment.problems) for environment in arm.environments]
        rows = [rows_to_train_on(store, arm, environment) for environment in arm.environments]
        return Trainer(arm, tables, rows, loaded.roller, updater, checkpoint.ledger, checkpoint.problems_drawn)


def _progress(command: Train, ledger: Ledger, recent: Ledger, step: StepRecord) -> Progress:
    spent = ledger.spent(command.unit)
    seconds_left = max(0.0, command.budget - spent) * recent.device_seconds / recent.spent(command.unit)
    return Progress(
        done=spent, total=command.budget, step=ledger.steps, reward=step.metrics["reward"], seconds_left=seconds_left
    )


def _require_usable(command: Train, store: Store, loaded: _Loaded) -> None:
    """The last update has had no step after it to show that it broke the model."""
    extremes = [torch.stack(weight.detach().aminmax()) for weight in loaded.policy.model.parameters()]
    if not torch.cat(extremes).isfinite().all():
        raise ArmStopped("the weights are not finite")
    prompt = ProblemTable(store, command.arm.suites[0].problems).prompt(0)
    loaded.sampler.sample([Request(prompt, [0])], max_new_tokens=1, temperature=1.0)


def _save(
    command: Train,
    history: ArmHistory,
    policy: Policy,
    trainer: Trainer,
    parent: Checkpoint,
    steps: list[StepRecord],
    evaluated: bool,
) -> Checkpoint:
    def write_weights(folder: Path) -> None:
        policy.save(folder, command.arm.model.end_tokens)

    name = f"step{trainer.ledger.steps:07d}"
    weights = history.store.put_files(f"{history.prefix}/files/{name}-weights", write_weights)
    return Checkpoint(
        id=checkpoint_id(trainer.ledger.steps),
        parent=parent.id,
        time=time.time(),
        ledger=trainer.ledger,
        problems_drawn=trainer.problems_drawn,
        steps=steps,
        evaluated=evaluated,
        weights_id=content_id([sha for file, sha in weights.sha256.items() if file.endswith(".safetensors")]),
        weights=weights,
        optimizer=history.store.put_files(f"{history.prefix}/files/{name}-optimizer", trainer.updater.save_state),
    )
