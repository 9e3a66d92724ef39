"""The RL step."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

from rlscale.components.sampling.engine import Engine
from rlscale.components.storage.arms import StepRecord
from rlscale.components.study.arm import Arm
from rlscale.components.training.batches import Batch, BatchMaker, OutOfProblems
from rlscale.components.training.ledger import Ledger, step_cost, update_passes
from rlscale.components.training.schedule import learning_rate
from rlscale.components.training.update import Updater
from rlscale.components.training.utilisation import Stopwatch


class Trainer:
    """Every rank runs this in step. With a remote engine, only the leader samples."""

    def __init__(self, arm: Arm, maker: BatchMaker, engine: Engine, updater: Updater, ledger: Ledger) -> None:
        self.ledger = ledger
        self.maker = maker
        self.updater = updater
        self._arm = arm
        self._engine = engine
        self._team = updater.policy.network.team

    def step(self) -> StepRecord:
        recipe, position = self._arm.recipe, self.maker.position
        watch, step = Stopwatch(self._team.device), self.ledger.steps + 1
        lr = learning_rate(recipe, step)

        # The lag is fixed, not a race: batch n is sampled by the weights of step n - 1 - staleness.
        while len(position.ahead) < max(recipe.staleness, 1) and not position.dead_end:
            self._queue(self._start_batch()())
        if position.dead_end and not position.ahead:
            raise OutOfProblems(*position.dead_end)
        batch = position.ahead.pop(0)
        next_batch = self._start_batch() if recipe.staleness and not position.dead_end else None
        with watch.timing("update"):
            metrics = self.updater.learn(batch.rollouts, lr)
        with watch.timing("idle"):
            if next_batch:
                self._queue(next_batch())
        with watch.timing("sync"):
            gap = self._engine.sync(step)

        metrics |= {"lr": lr} | ({} if gap is None else {"sync_gap": gap})
        record = self._team.from_leader(lambda: self._record(batch, metrics, watch))
        self.ledger += record.cost
        return record

    def _start_batch(self) -> Callable[[], Batch | OutOfProblems]:
        """Returns a function that waits for it."""
        made: Future[Batch | OutOfProblems] = Future()

        def make() -> None:
            try:
                made.set_result(self.maker.make())
            except OutOfProblems as dead_end:
                made.set_result(dead_end)
            except Exception as error:
                made.set_exception(error)

        if not self._engine.is_remote:
            make()
            made.result()
            return made.result
        if self._team.leads:
            Thread(target=make, daemon=True).start()
        return lambda: self._team.from_leader(made.result)

    def _queue(self, made: Batch | OutOfProblems) -> None:
        if isinstance(made, Batch):
            self.maker.position.ahead.append(made)
        else:
            self.maker.position.dead_end = (made.cause, made.advice)

    def _record(self, batch: Batch, metrics: dict[str, float], watch: Stopwatch) -> StepRecord:
        recipe, shape = self._arm.recipe, self._arm.model.shape
        trained = [rollout.lengths for rollout in batch.rollouts]
        nominal_tokens = recipe.epochs * sum(prompt + length for prompt, lengths in trained for length in lengths)
        per_token = 2 * shape.matmul_weights * update_passes(recipe)
        run = int(metrics.pop("tokens_run"))
        cost = step_cost(shape, recipe, batch.sampled, trained) + Ledger(
            flops_saved=max(0, nominal_tokens - run) * per_token,
            device_seconds=watch.elapsed() * (self._team.size + self._engine.own_devices),
        )
        versions = [sample.weights_version for rollout in batch.rollouts for sample in rollout.samples]
        metrics["staleness"] = self.ledger.steps - min(versions, default=self.ledger.steps)
        metrics["update_flops_per_second"] = run * per_token / watch.seconds["update"] / self._team.size
        return StepRecord(cost=cost, metrics=batch.metrics | metrics | watch.metrics(), time=time.time())
