"""Supervised training on worked traces."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import ArmStopped, UserError
from rlscale.components.core.ledger import FORWARD_AND_BACKWARD, Ledger
from rlscale.components.core.records import Files, Record
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.conversation import Conversation
from rlscale.components.models.network import Network
from rlscale.components.storage.history import checkpoint_id
from rlscale.components.storage.store import DamagedStore, Store
from rlscale.components.system.preemption import Preempted
from rlscale.components.system.ranks import Ranks
from rlscale.components.system.sharing import paid_seconds
from rlscale.components.training.batches import Position
from rlscale.components.training.checkpoints import joined, load_state, save_state
from rlscale.components.training.learner import Learner
from rlscale.components.training.schedule import draw_problems

_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.3


class Unfinished(Record):
    """A warm start's latest state to resume from."""

    state: Files
    ledger: Ledger


class WarmStartStates:
    """Stores the state of a warm start that is under way, and keeps only the latest."""

    def __init__(self, store: Store, arm: Arm, ranks: Ranks) -> None:
        self._store, self._ranks, self._prefix = store, ranks, f"warming/{arm.start_id}"
        self._key = f"{self._prefix}/head.json"
        self._latest = ranks.from_leader(lambda: store.find(self._key, Unfinished))

    def resume(self, learner: Learner) -> tuple[Position, Ledger] | None:
        """Load the latest state into a learner. Without a sound one, the warm start begins again."""
        folder = None
        with suppress(DamagedStore):
            folder = self._store.open_files(self._latest.state) if self._latest else None
        if not (all(self._ranks.gather(bool(folder))) and folder and self._latest):
            return None
        return load_state(learner.state(with_weights=True), folder, self._ranks), self._latest.ledger

    def save(self, learner: Learner, position: Position, ledger: Ledger) -> None:
        store, ranks, older = self._store, self._ranks, self._latest
        staged = store.stage(lambda folder: save_state(learner.state(with_weights=True), position, folder, ranks))
        prefix = f"{self._prefix}/{ranks.from_leader(lambda: checkpoint_id(ledger.steps))}"
        latest = Unfinished(state=joined(store.put_staged(prefix, staged), ranks), ledger=ledger)
        self._latest = ranks.from_leader(lambda: store.update(self._key, Unfinished, lambda _: latest))
        ranks.from_leader(lambda: store.backend.delete(older.state.prefix) if older else None)

    def clear(self) -> None:
        self._ranks.from_leader(lambda: self._store.backend.delete(self._prefix))


def train_on_traces(
    store: Store,
    arm: Arm,
    network: Network,
    tokenizer: Any,
    states: WarmStartStates,
    every_minutes: float,
    on_step: Callable[[int, int], None],
) -> Ledger:
    """Train from the latest stored state, and store one every so many minutes and when preempted."""
    settings, ranks = arm.warm_start, network.ranks
    assert settings
    learner = Learner(network, Recipe(lr=settings.lr))
    tables = [ProblemTable(store, environment.problems) for environment in arm.environments]
    sources = [
        (table, rows, environment)
        for table, environment in zip(tables, arm.environments, strict=True)
        if (rows := table.rows_with_traces())
    ]
    sizes, weights = [len(rows) for _, rows, _ in sources], [each.weight for *_, each in sources]
    conversations = [Conversation.of_agent(tokenizer, each.agent) if each.agent else None for *_, each in sources]
    end = [tokenizer.eos_token_id] if tokenizer.eos_token_id is not None else arm.model.end_tokens[:1]
    end = end if arm.model.turn_end is None else [arm.model.turn_end]
    position, ledger = states.resume(learner) or (Position([0] * len(sources)), Ledger())
    saved_at = time.monotonic()
    for step in range(ledger.steps + 1, settings.steps + 1):
        started = paid_seconds()
        picks, drawn = draw_problems(-1, sizes, weights, list(position.drawn), settings.batch)
        chosen = [(sources[index][0], sources[index][1][place]) for index, place in picks]
        problems = [table.problem(row) for table, row in chosen]
        traces = tokenizer([problem.trace for problem in problems], add_special_tokens=False)["input_ids"]
        episodes = []
        for (index, _), (table, row), problem, trace in zip(picks, chosen, problems, traces, strict=True):
            episode = Episode(table.prompt(row), trace + end)
            if (conversation := conversations[index]) and (messages := problem.facts.get("conversation")):
                episode = conversation.demonstrated(episode.prompt, messages)
            room = (arm.model.context or 10**9) - len(episode.prompt)
            episodes.append(Episode(episode.prompt, episode.completion[:room], episode.mask[:room]))
        share = step / settings.steps
        lr = settings.lr * min(1.0, share / _WARM_UP_SHARE, (1 - share) / _DECAY_SHARE + 0.02)
        tokens = sum(len(episode.scored) for episode in episodes)
        try:
            learner.update(episodes, partial(_mean_loss, tokens), lr, may_give_way=True)
        except Preempted:
            states.save(learner, position, ledger)
            raise
        except ArmStopped as error:
            raise UserError(f"In the warm start, {error}. Lower warm_start.lr.") from error
        on_step(step, settings.steps)
        forward = sum(arm.model.shape.forward(len(each.prompt) + len(each.completion)) for each in episodes)
        ledger += Ledger(
            steps=1,
            samples=len(episodes),
            prompt_tokens=sum(len(episode.prompt) for episode in episodes),
            completion_tokens=tokens,
            environment_tokens=sum(len(episode.completion) for episode in episodes) - tokens,
            flops_by_pass={"warm_start": FORWARD_AND_BACKWARD * forward},
            device_seconds=(paid_seconds() - started) * ranks.size,
        )
        position = Position(drawn)
        if ranks.gather(time.monotonic() - saved_at >= 60 * every_minutes)[0]:
            states.save(learner, position, ledger)
            saved_at = time.monotonic()
    return ledger


def _mean_loss(tokens: int, logprobs: torch.Tensor, _: object) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return -logprobs.sum() / tokens, {}
