"""One RL step, from top to bottom: draw problems, roll out, grade, advantages, loss, update, sync, record."""

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Episode, lengths_of
from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Ledger, step_cost, update_passes
from rlscale.components.models.logprobs import MicroBatch
from rlscale.components.rollouts.collector import RolloutCollector
from rlscale.components.rollouts.episodes import Group
from rlscale.components.sampling.sampler import Engine
from rlscale.components.storage.history import StepRecord
from rlscale.components.system.preemption import Preempted
from rlscale.components.system.sharing import paid_seconds
from rlscale.components.training.advantages import generalised_advantages
from rlscale.components.training.batches import (
    Batch,
    BatchQueue,
    ProblemStream,
    batch_metrics,
    endless_refill,
    interruption_of,
    with_overlong_penalty,
)
from rlscale.components.training.learner import Experience, Learners, Loss, TokenLayout, value_loss
from rlscale.components.training.objectives import Tokens, k3
from rlscale.components.training.schedule import learning_rate


class Trainer:
    """Trains one arm a step at a time. Every rank has one, and they step together."""

    def __init__(
        self,
        arm: Arm,
        problems: ProblemStream,
        collector: RolloutCollector,
        engine: Engine,
        learners: Learners,
        ledger: Ledger,
    ) -> None:
        self.arm, self.problems, self.learners, self.ledger = arm, problems, learners, ledger
        self.ranks = learners.policy.network.ranks
        self.position = problems.position.copy()
        """The place in the data after the last whole step."""
        self.writing: list[Future[Path]] = []
        """A checkpoint's writing of the weights and the optimizer's state, which must end before the next update."""
        self._collector, self._engine = collector, engine
        self._batches = BatchQueue(self.collect_batch, problems.position, arm.recipe.staleness, self.ranks, engine)

    def step(self) -> StepRecord:
        """Take one step, and return what it cost and measured. If it raises Preempted, no weight has changed."""
        self.ranks.give_way()
        watch, step = Stopwatch(self.ranks.device), self.ledger.steps + 1
        lr = learning_rate(self.arm.recipe, step)
        batch = self._batches.take()  # From collect_batch, which with staleness ran some steps ago.
        with watch.timing("idle"):
            if self.writing:
                while self.writing:
                    self.writing.pop().result()
                self.ranks.wait_for_all()
        with watch.timing("sync"):
            self._engine.release_memory()
        with watch.timing("update"):
            metrics = learn(self.learners, batch.groups, lr) | {"lr": lr}
        with watch.timing("idle"):
            self.position = self._batches.settle()
        # The step is whole without this, and nothing is sampled after notice.
        with watch.timing("sync"), suppress(Preempted):
            self.ranks.give_way()
            if (gap := self._engine.sync(step)) is not None:
                metrics["sync_gap"] = gap
        metrics["micro_batch_tokens"] = self.learners.policy.network.token_budget
        record = self.ranks.from_leader(lambda: self._record(batch, metrics, watch))
        self.ledger += record.cost
        return record

    def collect_batch(self) -> Batch:
        """Draw problems, roll them out and grade them, until there are enough groups to train on."""
        recipe, seed, number = self.arm.recipe, self.arm.seed, self.problems.begin_batch()
        wanted, interruption = recipe.prompts_per_step, interruption_of(recipe, seed, number)
        epoch = self.problems.epoch
        groups: list[Group] = []
        kept: list[list[Episode]] = []
        seconds: Counter[str] = Counter()
        while not groups or (recipe.equal_groups == "refill" and len(kept) < wanted):
            if len(groups) >= wanted * (1 + recipe.max_refill):
                raise endless_refill(groups, len(kept))
            # A refill draws twice what is missing, which saves rounds at little waste.
            assignments = self.problems.draw(min(wanted, 2 * (wanted - len(kept))), first_group=len(groups))
            graded = self._collector.roll_out(
                assignments, recipe.max_new_tokens, recipe.temperature, interruption, number - 1, epoch
            )
            if not groups and not any(group.counted for group in graded):
                raise RlscaleError(f"No sample of a batch could be graded: {graded[0].grades[0].cause}. Correct that.")
            self.problems.count_solved(graded)
            seconds.update(self._collector.seconds)
            for group in graded:
                if recipe.reward == "random":
                    coin = random.Random(seed_for("reward", seed, number, len(groups)))
                    tossed = [replace(episode, reward=float(coin.random() < 0.5)) for episode in group.episodes]
                    group = replace(group, episodes=tossed)
                has_signal = len({episode.reward for episode in group.counted}) > 1
                has_baseline = len(group.counted) >= recipe.fewest_samples
                if len(kept) < wanted and has_baseline and (has_signal or recipe.equal_groups == "keep"):
                    kept.append([with_overlong_penalty(episode, recipe) for episode in group.counted])
                groups.append(group)
        metrics = batch_metrics(groups, wanted, len(kept))
        metrics |= {f"seconds_{name}": spent for name, spent in seconds.items()}
        usage = sum((group.usage for group in groups), Ledger())
        return Batch(kept, lengths_of(group.episodes for group in groups), metrics, usage)

    def _record(self, batch: Batch, metrics: dict[str, float], watch: "Stopwatch") -> StepRecord:
        recipe, shape = self.arm.recipe, self.arm.model.shape
        trained = lengths_of(batch.groups)
        nominal_tokens = recipe.epochs * sum(prompt + length for prompt, lengths in trained for length in lengths)
        tokens_run, flops_per_token = int(metrics.pop("tokens_run")), 2 * shape.matmul_weights * update_passes(recipe)
        cost = step_cost(shape, recipe, batch.sampled, trained).with_usage(batch.usage) + Ledger(
            flops_saved=max(0, nominal_tokens - tokens_run) * flops_per_token,
            device_seconds=watch.paid() * (self.ranks.size + self._engine.own_devices),
        )
        versions = [episode.weights_version for group in batch.groups for episode in group]
        metrics["staleness"] = self.ledger.steps - min(versions, default=self.ledger.steps)
        metrics["update_flops_per_second"] = tokens_run * flops_per_token / watch.seconds["update"] / self.ranks.size
        return StepRecord(cost=cost, metrics=batch.metrics | metrics | watch.metrics(), time=time.time())


def learn(learners: Learners, groups: Sequence[list[Episode]], lr: float) -> dict[str, float]:
    """Update the policy and any critic on a batch. Metrics are means over the updates, but `tokens_run` is a sum."""
    if not groups:
        return {"tokens_run": 0}
    recipe, experience = learners.recipe, estimate_advantages(learners, groups)
    updates: list[dict[str, float]] = []
    for part in np.array_split(np.arange(len(groups)), min(recipe.updates_per_batch, len(groups))) * recipe.epochs:
        chosen = [index for index, group in enumerate(experience.groups) if part[0] <= group <= part[-1]]
        updates.append(learners.policy.update(*policy_loss(learners, experience, chosen), lr, may_give_way=not updates))
        if critic := learners.critic:
            critic_lr = lr * (recipe.critic.lr or recipe.lr) / recipe.lr
            updates[-1]["value_loss"] = critic.update(*value_loss(recipe, experience, chosen), critic_lr)["loss"]
    metrics = {name: fmean(update.get(name, 0.0) for update in updates) for name in sorted(set().union(*updates))}
    if compared := metrics.pop("tokens_compared", 0):
        metrics["sampler_gap"] /= compared
    return metrics | {"tokens_run": sum(update["tokens_run"] for update in updates)}


def estimate_advantages(learners: Learners, groups: Sequence[list[Episode]]) -> Experience:
    """Work out each token's advantage, and all else that stays fixed during a batch's updates."""
    recipe, episodes = learners.recipe, [episode for group in groups for episode in group]
    rewards, sizes = torch.tensor([episode.reward for episode in episodes]), list(map(len, groups))
    if wrong := [size for size in sizes if not recipe.fewest_samples <= size <= recipe.samples_per_prompt]:
        raise ValueError(f"a group has {wrong[0]} samples, not {recipe.samples_per_prompt}")
    group_of = [number for number, group in enumerate(groups) for _ in group]
    reference = None
    if learners.reference:
        reference = learners.reference.score_all(episodes, recipe.temperature, may_give_way=True)
    old = learners.old_logprobs(episodes, rewards.split(sizes))
    penalties = [torch.zeros(len(episode.logprobs)) for episode in episodes]
    if reference and old and recipe.kl_in == "reward":
        penalties = [recipe.kl * (ours - theirs) for ours, theirs in zip(old, reference, strict=True)]
    if learners.critic:
        values = learners.critic.network.score_all(episodes, recipe.temperature, may_give_way=True)
        by_token = [torch.cat([-p[:-1], reward - p[-1:]]) for reward, p in zip(rewards, penalties, strict=True)]
        advantages, returns = generalised_advantages(by_token, values, recipe.critic)
        return Experience(episodes, group_of, advantages, old, reference, values, returns)
    totals = learners.advantages((rewards - torch.stack([each.sum() for each in penalties])).split(sizes))
    advantages = [total.expand(len(each)) for total, each in zip(totals, penalties, strict=True)]
    return Experience(episodes, group_of, advantages, old, reference)


def policy_loss(learners: Learners, experience: Experience, chosen: list[int]) -> tuple[list[Episode], Loss]:
    """Return those of the chosen episodes that give a gradient, and the loss of any micro-batch of them."""
    recipe, weights = learners.recipe, experience.token_weights(learners.recipe, chosen)
    useful = [index for index in chosen if learners.needs_every_episode or experience.advantages[index].any()]

    def loss_of(logprobs: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        layout = TokenLayout([useful[position] for position in batch.indices], batch, logprobs.device)
        old = layout.joined(experience.old_logprobs) if experience.old_logprobs else logprobs.detach()
        sampled, weight = layout.sampler_logprobs(), layout.repeated(weights)
        tokens = Tokens(logprobs, old, layout.joined(experience.advantages), layout.episode)
        terms, clipped = learners.objective(tokens, recipe)
        trainers = old if recipe.old_policy == "trainer" else logprobs.detach()
        metrics = {
            "clipped_share": (clipped * weight).sum(),
            "sampler_gap": (trainers - sampled).abs().sum(),
            "tokens_compared": torch.tensor(len(logprobs)),
        }
        if recipe.importance_cap:
            # Capped token by token: over a whole sequence, small gaps would compound past any cap.
            importance = (trainers - sampled).exp()
            terms = terms * importance.clamp(max=recipe.importance_cap)
            metrics["importance_capped_share"] = ((importance > recipe.importance_cap) * weight).sum()
        if experience.reference_logprobs:
            divergence = k3(logprobs, layout.joined(experience.reference_logprobs))
            terms = terms - recipe.kl * divergence if recipe.kl_in == "loss" else terms
            metrics["kl"] = (divergence * weight).sum()
        return -(terms * weight).sum(), metrics

    return [experience.episodes[index] for index in useful], loss_of


class Stopwatch:
    """Measures where a step's time went, and how busy the device was."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = {}
        self._device = device
        self._started, self._processor = time.perf_counter(), time.process_time()
        self._paid = paid_seconds()
        self._gpu_readings: list[float] = []

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def paid(self) -> float:
        return paid_seconds() - self._paid

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        if self._device.type == "cuda":
            # It needs nvidia-ml-py, and a driver that allows the query.
            with suppress(Exception):
                self._gpu_readings.append(torch.cuda.utilization() / 100)
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started

    def metrics(self) -> dict[str, float]:
        metrics = {f"seconds_{name}": value for name, value in self.seconds.items()}
        if self._device.type == "cpu":
            busy = (time.process_time() - self._processor) / (self.elapsed() * torch.get_num_threads())
            return metrics | {"utilisation": min(busy, 1.0)}
        metrics["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if self._gpu_readings:
            metrics["utilisation"] = fmean(self._gpu_readings)
        return metrics
