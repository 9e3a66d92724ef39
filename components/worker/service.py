"""What each rank does. It keeps the last weights in memory, so that a ladder loads its model once."""

import gc
from collections.abc import Callable

import torch

from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.grading.failures import FailureWatch
from rlscale.components.environments.grading.pool import GradingPool, limits_of, usable_cores
from rlscale.components.environments.rollouts import Roller
from rlscale.components.evaluation.budgets import probe_budgets
from rlscale.components.evaluation.evaluate import evaluate
from rlscale.components.evaluation.text import probe_text
from rlscale.components.models.locking import base_folder, load_tokenizer
from rlscale.components.models.policy import Policy
from rlscale.components.sampling.choice import uses_vllm
from rlscale.components.sampling.engine import BuiltinEngine, Engine
from rlscale.components.sampling.vllm.engine import Fleet, VllmEngine
from rlscale.components.storage.arms import ArmHistory, Checkpoint
from rlscale.components.storage.store import Store, store_at
from rlscale.components.study.curves import find_evaluation
from rlscale.components.study.start import WarmStarted, warm_start_key
from rlscale.components.training.network import Network
from rlscale.components.training.team import ALONE, Team
from rlscale.components.training.warm_start import train_on_traces
from rlscale.components.worker.loading import Loaded, load_policy, network_for, resume_trainer
from rlscale.components.worker.protocol import Command, Evaluate, Inspect, Probe, Progress, Train, WarmUp
from rlscale.components.worker.saving import write_weights
from rlscale.components.worker.stretch import Stretch


class Service:
    def __init__(self, on_progress: Callable[[Progress], None], team: Team = ALONE) -> None:
        self._on_progress = on_progress if team.leads else lambda progress: None
        self._team = team
        self._loaded: Loaded | None = None
        self._pool: GradingPool | None = None
        self._fleet: Fleet | None = None

    def serve(self, command: Command) -> None:
        history = ArmHistory(store_at(command.store), command.arm.id)
        try:
            match command:
                case Train():
                    self._train(command, history)
                case Evaluate():
                    self._evaluate(command, history)
                case Probe():
                    self._probe(command, history)
                case WarmUp():
                    self._warm_up(command, history.store)
                case Inspect():
                    self._inspect()
        except BaseException:
            # The weights may be part of the way to a checkpoint that was never stored.
            self._loaded = None
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if self._fleet:
            self._fleet.close()

    def _evaluate(self, command: Evaluate, history: ArmHistory) -> None:
        checkpoint = history.checkpoint(command.checkpoint)
        loaded = self._load(command, history.store, checkpoint)
        if self._team.leads or not loaded.engine.is_remote:
            # vLLM does its own batching, and needs many requests at once to stay busy.
            batch = command.hardware.sampling_batch * (32 if loaded.engine.is_remote else self._team.size)
            devices = self._team.size + loaded.engine.own_devices
            evaluate(
                history.store,
                command.arm,
                command.suite,
                checkpoint.weights_id,
                loaded.roller,
                batch,
                devices,
                self._count,
            )

    def _probe(self, command: Probe, history: ArmHistory) -> None:
        arm, store, checkpoint = command.arm, history.store, history.checkpoint(command.checkpoint)
        loaded = self._load(command, store, checkpoint)
        if command.what == "text":
            probe_text(store, arm, checkpoint.weights_id, loaded.network, loaded.roller.tokenizer)
        elif self._team.leads or not loaded.engine.is_remote:
            long = arm.probes.suite and find_evaluation(store, arm, arm.probes.suite, checkpoint)
            assert long, "the long samples come first"
            probe_budgets(store, arm, long, loaded.roller, self._team.size + loaded.engine.own_devices, self._count)

    def _train(self, command: Train, history: ArmHistory) -> None:
        start = self._team.from_leader(lambda: history.checkpoint(history.head().checkpoint or ""))
        if start.ledger.spent(command.unit) >= command.budget:
            return
        loaded = self._load(command, history.store, start)
        loaded.trainer = loaded.trainer or resume_trainer(history.store, command.arm, command.hardware, loaded, start)
        loaded.key = (command.arm.id, Stretch(command, history, loaded.trainer, start).train(self._on_progress))

    def _warm_up(self, command: WarmUp, store: Store) -> None:
        arm, self._loaded = command.arm, None
        assert arm.warm_start
        total = arm.warm_start.steps
        network = network_for(Policy.load(base_folder(store, arm.model), arm.precision), command.hardware, self._team)
        ledger = train_on_traces(
            store, arm, network, load_tokenizer(store, arm.model), lambda step, _: self._count(step, total)
        )
        weights = store.put_files(
            "models/files/warm", lambda folder: write_weights(arm, network, folder, as_adapter=False)
        )
        self._team.from_leader(lambda: store.create(warm_start_key(arm), WarmStarted(weights=weights, ledger=ledger)))

    def _inspect(self) -> None:
        team = self._team
        total = torch.tensor([team.rank + 1.0], device=team.device)
        if team.size > 1:
            torch.distributed.all_reduce(total)
        name = torch.cuda.get_device_name(team.device) if team.device.type == "cuda" else "CPU"
        facts = {"devices": team.gather(name), "sum_of_ranks": total.item(), "torch": torch.__version__}
        self._on_progress(Progress(done=1, total=1, facts=facts))

    def _count(self, done: int, total: int) -> None:
        self._on_progress(Progress(done=done, total=total))

    def _load(self, command: Command, store: Store, checkpoint: Checkpoint) -> Loaded:
        arm, grading = command.arm, command.grading
        if self._loaded is None or self._loaded.key != (arm.id, checkpoint.id):
            self._loaded = None
            gc.collect()
            network = network_for(load_policy(store, arm, checkpoint), command.hardware, self._team)
            engine = self._engine(command, store, checkpoint, network)
            engine.sync(checkpoint.step)
            team = self._team.alone() if engine.is_remote else self._team
            workers = grading.workers or min(16, max(1, usable_cores() * command.hardware.nodes // team.size))
            self._pool = self._pool or GradingPool(limits_of(grading), workers)
            roller = Roller(
                engine.sampler,
                load_tokenizer(store, arm.model),
                self._pool,
                FailureWatch(grading.max_failure_share),
                team,
            )
            self._loaded = Loaded((arm.id, checkpoint.id), network, engine, roller)
        return self._loaded

    def _engine(self, command: Command, store: Store, checkpoint: Checkpoint, network: Network) -> Engine:
        arm, hardware = command.arm, command.hardware
        if not uses_vllm(hardware):
            engine = BuiltinEngine(
                network, lambda: load_policy(store, arm, checkpoint), arm.model.end_tokens, hardware.sampling_batch
            )
            if not engine.sampler.uses_cache:
                warning = f"{arm.model_name} is sampled without a KV cache, which is right but many times slower."
                self._on_progress(Progress(done=0, total=1, warning=warning))
            return engine
        if self._fleet and self._fleet.key != Fleet.key_for(arm, hardware):
            self._fleet.close()
            self._fleet = None
        self._fleet = self._fleet or Fleet(arm, hardware, leads=self._team.leads)
        prompt = ProblemTable(store, arm.suites[0].problems).prompt(0)
        return VllmEngine(self._fleet, network, arm, hardware, store.open_files(arm.model.tokenizer), prompt)
