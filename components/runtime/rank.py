"""One rank of an arm, as a process that a node starts. It serves commands until its connection closes."""

import gc
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

if __name__ == "__main__":
    # The collector would spend a quarter of the start on walking the libraries' objects. `main` turns it on again.
    gc.disable()

import torch

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.tools.host import ToolHosts
from rlscale.components.evaluation.evaluate import evaluate, probe_budgets, probe_text
from rlscale.components.evaluation.measurements import Evaluation, evaluation_key, rows_to_train_on
from rlscale.components.models.locking import WarmStarted, base_folder, load_tokenizer, warm_start_key
from rlscale.components.models.network import Network
from rlscale.components.models.policy import Policy
from rlscale.components.models.weights import open_policy, whole_state
from rlscale.components.rollouts.agents import AgentPlayer
from rlscale.components.rollouts.collector import RolloutCollector
from rlscale.components.runtime.protocol import (
    COMMANDS,
    GIVE_WAY,
    Command,
    Evaluate,
    FinishStoring,
    Inspect,
    Probe,
    Progress,
    Reply,
    Train,
    TrainOnTraces,
)
from rlscale.components.sampling.builtin import BuiltinEngine
from rlscale.components.sampling.sampler import Engine, uses_vllm
from rlscale.components.sampling.vllm.engine import VllmEngine
from rlscale.components.sampling.vllm.launch import VllmServers, choose_setup
from rlscale.components.storage.history import ArmHistory, Checkpoint, StepRecord
from rlscale.components.storage.store import Store, store_at
from rlscale.components.system import preemption
from rlscale.components.system.child import Channel
from rlscale.components.system.devices import usable_cores
from rlscale.components.system.ranks import ONE_RANK, Ranks
from rlscale.components.system.sharing import DeviceClock
from rlscale.components.training.batches import ProblemStream, position_after, reference_checkpoint
from rlscale.components.training.checkpoints import CheckpointWriter, load_state, train_until, write_weights
from rlscale.components.training.learner import Learners
from rlscale.components.training.loop import Trainer
from rlscale.components.training.memory import RUNTIME_BYTES, Device, choose_passes, vllm_share
from rlscale.components.training.warm_start import WarmStartStates, train_on_traces
from rlscale.components.verifiers.pool import FailureWatch, GradingPool

_SECONDS_BETWEEN_STEPS_SHOWN = 0.25


@dataclass
class Loaded:
    """What a rank holds in memory for one checkpoint of one arm."""

    arm_id: str
    stages_begun: int
    checkpoint_id: str
    network: Network
    engine: Engine
    collector: RolloutCollector
    trainer: Trainer | None = None

    @property
    def samples_here(self) -> bool:
        return self.network.ranks.is_leader or not self.engine.is_remote

    @property
    def devices(self) -> int:
        return self.network.ranks.size + self.engine.own_devices


class Rank:
    """Carries out commands, and keeps the model loaded from one to the next."""

    def __init__(self, ranks: Ranks = ONE_RANK) -> None:
        self._ranks = ranks
        self._on_progress: Callable[[Progress], None] = lambda progress: None
        self._loaded: Loaded | None = None
        self._pool: GradingPool | None = None
        self._tools: ToolHosts | None = None
        self._vllm: VllmServers | None = None
        self._writer: CheckpointWriter | None = None
        self.clock = DeviceClock()

    @property
    def holds_devices(self) -> bool:
        return self._loaded is not None

    def call(self, command: Command, on_progress: Callable[[Progress], None]) -> None:
        if self._ranks.is_leader:
            self._on_progress = on_progress
        history = ArmHistory(store_at(command.store), command.arm.id)
        self._require_device(command)
        if command.arms_per_gpu > 1 and (gpu_bytes := self._ranks.gpu_bytes):
            # Otherwise its allocator would keep what it has freed from the other arms.
            torch.cuda.set_per_process_memory_fraction(1 / command.arms_per_gpu - RUNTIME_BYTES / gpu_bytes)
        try:
            match command:
                case Train():
                    self._train(command, history)
                case Evaluate():
                    self._evaluate(command, history)
                case Probe():
                    self._probe(command, history)
                case TrainOnTraces():
                    self._warm_start(command, history.store)
                case Inspect():
                    self._inspect()
                case FinishStoring():
                    self._finish_storing()
                    self._on_progress(Progress(done=1, total=1, is_stored=True))
        except BaseException:
            # The weights may be part of the way to a checkpoint that was never stored.
            self._loaded = None
            self.wind_down()
            raise

    def wind_down(self) -> None:
        """Let any upload end. Its failure is not raised, since another is already being reported."""
        writer, self._writer = self._writer, None
        if writer:
            with suppress(Exception):
                writer.wait_until_stored()

    def close(self) -> None:
        self.wind_down()
        for resource in (self._pool, self._tools, self._vllm):
            if resource:
                resource.close()
        self._loaded = self._pool = self._tools = self._vllm = None

    def _require_device(self, command: Command) -> None:
        """Never let a CPU stand in for a GPU in silence."""
        if self._ranks.device.type != "cpu" or command.hardware.device == "cpu":
            return
        cause = (
            f"torch {torch.__version__} cannot use a GPU here. "
            "Install a CUDA build of torch that suits the driver, or set hardware.device to cpu."
        )
        if command.hardware.device == "gpu":
            raise UserError(f"hardware.device is gpu, but {cause}")
        if os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
            self._warn(f"Training runs on the CPU, since {cause}")

    def _train(self, command: Train, history: ArmHistory) -> None:
        # A stage starts as a resumed run does, from the store, so that the two cannot differ.
        starts_stage = self._loaded and self._loaded.stages_begun != len(command.arm.recipe.stages)
        if starts_stage or (self._writer and self._writer.lease != command.lease):
            self._finish_storing()
        if starts_stage:
            self._loaded = None
        start = self._checkpoint(history, self._writer.latest.id if self._writer else None)
        budget = command.budget
        if budget.is_reached_by(start.ledger):
            return
        loaded = self.load(command, history.store, start)
        trainer = loaded.trainer = loaded.trainer or resume_trainer(command, history.store, loaded, start)
        started = time.monotonic()

        def report(step: StepRecord) -> None:
            spent = trainer.ledger.spent(budget.unit)
            pace = (time.monotonic() - started) / (spent - start.ledger.spent(budget.unit))
            left, reward = max(0.0, budget.amount - spent) * pace, step.metrics["reward"]
            self._on_progress(
                Progress(done=spent, total=budget.amount, step=trainer.ledger.steps, reward=reward, seconds_left=left)
            )

        writer = self._writer = self._writer or CheckpointWriter(
            trainer, history, command.lease, command.checkpoints, start
        )
        train_until(budget, command.limit, command.branch_points, trainer, writer, report)
        loaded.checkpoint_id = writer.latest.id
        self._on_progress(Progress(done=1, total=1, uploading=writer.latest))

    def _checkpoint(self, history: ArmHistory, name: str | None) -> Checkpoint:
        """Return a checkpoint, or by default the head. The one in memory can be used while it is being stored."""
        if self._writer and self._writer.latest.id == name:
            return self._writer.latest
        self._finish_storing()
        return self._ranks.from_leader(lambda: history.checkpoint(name or history.head().checkpoint or ""))

    def _finish_storing(self) -> None:
        if self._writer:
            self._writer.wait_until_stored()
        self._writer = None

    def _evaluate(self, command: Evaluate, history: ArmHistory) -> None:
        arm, store, checkpoint = command.arm, history.store, self._checkpoint(history, command.checkpoint)
        loaded = self.load(command, store, checkpoint)
        # vLLM needs many requests at once to stay busy, and an agent's episodes each start as soon as another ends.
        is_queued = uses_vllm(command.hardware) or command.suite.agent
        batch = command.hardware.sampling_batch * loaded.collector.ranks.size * (32 if is_queued else 1)
        if loaded.samples_here:
            evaluate(
                store, arm, command.suite, checkpoint.weights_id, loaded.collector, batch, loaded.devices, self._count
            )

    def _probe(self, command: Probe, history: ArmHistory) -> None:
        arm, store, checkpoint = command.arm, history.store, self._checkpoint(history, command.checkpoint)
        loaded = self.load(command, store, checkpoint)
        if command.what == "text":
            probe_text(store, arm, checkpoint.weights_id, loaded.network, loaded.collector.tokenizer)
        elif loaded.samples_here:
            assert arm.probes.suite
            unlimited = store.get(evaluation_key(arm, arm.probes.suite, checkpoint.weights_id), Evaluation)
            probe_budgets(store, arm, unlimited, loaded.collector, loaded.devices, self._count)

    def _warm_start(self, command: TrainOnTraces, store: Store) -> None:
        self.close()
        arm = command.arm
        network = network_for(Policy.open(base_folder(store, arm.model), arm.precision), command, self._ranks)
        states, minutes = WarmStartStates(store, arm, self._ranks), command.checkpoints.every_minutes
        ledger = train_on_traces(store, arm, network, load_tokenizer(store, arm.model), states, minutes, self._count)
        state = whole_state(network.policy.model, keep=self._ranks.is_leader)
        weights = store.put_files("models/files/warm", partial(write_weights, arm, network, state, as_adapter=False))
        self._ranks.from_leader(lambda: store.create(warm_start_key(arm), WarmStarted(weights=weights, ledger=ledger)))
        states.clear()

    def _inspect(self) -> None:
        ranks = self._ranks
        total = torch.tensor([ranks.rank + 1.0], device=ranks.device)
        if ranks.size > 1:
            torch.distributed.all_reduce(total)
        name = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "CPU"
        facts = {"devices": ranks.gather(name), "sum_of_ranks": total.item(), "torch": torch.__version__}
        self._on_progress(Progress(done=1, total=1, facts=facts))

    def _count(self, done: int, total: int) -> None:
        self._on_progress(Progress(done=done, total=total))

    def load(self, command: Command, store: Store, checkpoint: Checkpoint) -> Loaded:
        """Load a checkpoint and give its weights to a sampler, unless it is the one in memory."""
        arm, grading = command.arm, command.grading
        if self._loaded is None or (self._loaded.arm_id, self._loaded.checkpoint_id) != (arm.id, checkpoint.id):
            self._loaded = None
            gc.collect()
            network = network_for(open_policy(store, arm, checkpoint), command, self._ranks)
            engine = self._engine(command, store, checkpoint, network)
            engine.sync(checkpoint.step)
            ranks = self._ranks.alone() if engine.is_remote else self._ranks.for_thread("sampling")
            workers = grading.workers or min(16, max(1, usable_cores() * command.hardware.nodes // ranks.size))
            self._pool = self._pool or GradingPool.of_study(store, grading, workers, ranks.size)
            self._tools = self._tools or ToolHosts(grading)
            agents = AgentPlayer(self._tools, command.hardware.sampling_batch, ranks.size)
            watch = FailureWatch(grading.max_failure_share)
            collector = RolloutCollector(
                engine.sampler, load_tokenizer(store, arm.model), self._pool, watch, ranks, agents
            )
            self._loaded = Loaded(arm.id, len(arm.recipe.stages), checkpoint.id, network, engine, collector)
        return self._loaded

    def _engine(self, command: Command, store: Store, checkpoint: Checkpoint, network: Network) -> Engine:
        arm, hardware = command.arm, command.hardware
        if not uses_vllm(hardware):
            load_copy = partial(open_policy, store, arm, checkpoint)
            engine = BuiltinEngine(network, load_copy, arm.model.end_tokens, hardware.sampling_batch)
            if not engine.sampler.uses_cache:
                self._warn(f"{arm.model_name} is sampled without a KV cache, which is right but many times slower.")
            return engine
        setup = choose_setup(
            arm, hardware, self._ranks, vllm_share(arm, hardware, _smallest_device(hardware, self._ranks))
        )
        if setup.advice:
            self._warn(setup.advice)
        if self._vllm and self._vllm.wanted != setup:
            self._vllm.close()
            self._vllm = None
        self._vllm = self._vllm or VllmServers(setup, hardware, self._ranks)
        self._vllm.keep_tokenizer(store.open_files(arm.model.tokenizer))
        prompt = ProblemTable(store, arm.suites[0].problems).prompt(0)
        return VllmEngine(self._vllm, network, arm, hardware, prompt, self._warn)

    def _warn(self, warning: str) -> None:
        self._on_progress(Progress(done=0, total=1, warning=warning))


def _smallest_device(hardware: Hardware, ranks: Ranks) -> Device:
    # A size that was given for planning must not outweigh the real one.
    own = Device.of(hardware.model_copy(update={"device_memory_gb": None}), ranks.gpu_bytes)
    return min(ranks.gather(own), key=lambda device: device.bytes)


def network_for(policy: Policy, command: Command, ranks: Ranks, *, critic: bool = False) -> Network:
    """Place a model on the ranks, with passes that suit the smallest of their devices."""
    passes = choose_passes(command.arm, command.hardware, _smallest_device(command.hardware, ranks))
    options = {"recompute": passes.activation_checkpointing, "reduces_once": passes.reduces_once}
    return Network(policy, passes.micro_batch_tokens, ranks, critic=critic, **options)


def resume_trainer(command: Command, store: Store, loaded: Loaded, checkpoint: Checkpoint) -> Trainer:
    """Build a trainer around a loaded checkpoint, with its optimizer and its place in the data, and begin any stage."""
    arm, ranks, stages = command.arm, loaded.network.ranks, command.arm.recipe.stages
    line = ranks.from_leader(ArmHistory(store, arm.id).checkpoints) if stages else []
    reference = critic = None
    if arm.recipe.kl > 0:
        frozen = open_policy(store, arm, reference_checkpoint(arm, line))
        frozen.model.requires_grad_(False)
        reference = network_for(frozen, command, ranks)
    if arm.recipe.has_critic:
        critic = network_for(open_policy(store, arm, None), command, ranks, critic=True)
    learners = Learners(arm.recipe, loaded.network, reference, critic)
    if checkpoint.optimizer:
        position = load_state(learners.state(), store.open_files(checkpoint.optimizer), ranks)
    else:
        position = position_after(arm, line)
    for stage in stages[position.stages_entered :]:
        position.enter(stage)
        if stage.reset_optimizer:
            learners.reset_optimizers()
    problems = ProblemStream(store, arm, [rows_to_train_on(store, arm, each) for each in arm.environments], position)
    return Trainer(arm, problems, loaded.collector, loaded.engine, learners, checkpoint.ledger)


def main() -> None:
    """Serve commands from the launcher's socket until it closes."""
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGTERM, lambda *_: preemption.give_notice())
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ.pop("RLSCALE_WORKER_SOCKET"))
    channel = Channel(connection)
    commands: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(channel, commands), daemon=True).start()

    next_step_shown = 0.0

    def send(reply: Reply) -> None:
        channel.send(reply.model_dump_json())

    def report(progress: Progress) -> None:
        """Pass on a command's first step, and then a few a second, since each wakes the parent."""
        nonlocal next_step_shown
        if progress.step is not None:
            if time.monotonic() < next_step_shown:
                return
            next_step_shown = time.monotonic() + _SECONDS_BETWEEN_STEPS_SHOWN
        send(Reply(progress=progress))

    rank = Rank(Ranks.join(os.environ["RLSCALE_WORKER_RENDEZVOUS"]))
    while True:
        next_step_shown = 0.0
        try:
            rank.call(COMMANDS.validate_json(commands.get()), report)
            send(Reply())
        except Exception as error:
            traceback.print_exc()
            send(Reply.of_error(error))


def _read_commands(channel: Channel, commands: queue.SimpleQueue[str]) -> None:
    try:
        for message in channel:
            if message == GIVE_WAY:
                preemption.give_notice()
            else:
                commands.put(message)
    finally:
        # The parent is gone. The store is safe at any instant, so there is nothing to finish.
        os._exit(0)


if __name__ == "__main__":
    main()
