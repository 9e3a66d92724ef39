"""Turning scored episodes into new weights."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rlscale.components.config.schema import Recipe
from rlscale.components.errors import ArmStopped
from rlscale.components.models.policy import Policy
from rlscale.components.training.logprobs import Episode, MicroBatch, completion_logprobs, micro_batches
from rlscale.components.training.objectives import Tokens, grpo_loss

_STATE_FILE = "optimizer.safetensors"


@dataclass(frozen=True)
class Minibatch:
    """The episodes of one optimizer update."""

    episodes: list[Episode]
    advantages: list[float]
    size: int
    """Counts the episodes left out for having no gradient, too."""
    parts: list[MicroBatch]
    old_logprobs: list[torch.Tensor] | None


class Updater:
    def __init__(self, policy: Policy, reference: Policy | None, recipe: Recipe, token_budget: int) -> None:
        self._policy = policy
        self._reference = reference
        self._recipe = recipe
        self._token_budget = token_budget
        self._parameters: dict[str, torch.nn.Parameter] = dict(policy.model.named_parameters())
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), lr=recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )

    def minibatches(self, episodes: Sequence[Episode], advantages: Sequence[float]) -> list[Minibatch]:
        size = len(episodes) // self._recipe.updates_per_batch
        result = []
        for start in range(0, len(episodes), size):
            useful = [i for i in range(start, start + size) if advantages[i] != 0 or self._reference]
            kept = [episodes[i] for i in useful]
            parts = micro_batches(self._policy, kept, self._token_budget)
            # The first update is on-policy: its old log-probabilities are its current ones.
            old = [self._frozen_logprobs(self._policy, kept, part) for part in parts] if start else None
            result.append(Minibatch(kept, [advantages[i] for i in useful], size, parts, old))
        return result

    def backward(self, batch: Minibatch) -> dict[str, float]:
        """Leave the minibatch's gradient on the parameters."""
        self._optimizer.zero_grad()
        totals = defaultdict(float, loss=0.0, clipped_share=0.0)
        for number, part in enumerate(batch.parts):
            logprobs = completion_logprobs(self._policy, batch.episodes, part, self._recipe.temperature)
            lengths = self._policy.tensor([len(batch.episodes[i].completion) for i in part.indices])
            tokens = Tokens(
                logprobs=logprobs,
                old_logprobs=batch.old_logprobs[number] if batch.old_logprobs else logprobs.detach(),
                reference_logprobs=(
                    self._frozen_logprobs(self._reference, batch.episodes, part) if self._reference else None
                ),
                advantages=self._policy.tensor([batch.advantages[i] for i in part.indices]).repeat_interleave(lengths),
                weights=(1 / (lengths * batch.size)).repeat_interleave(lengths),
            )
            loss, metrics = grpo_loss(tokens, self._recipe)
            loss.backward()
            for name, value in metrics.items():
                totals[name] += value
        for parameter in self._parameters.values():
            # Adam moves on a zero gradient but skips a missing one, and skipping work must change nothing.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return dict(totals)

    def update(self, batch: Minibatch, lr: float) -> dict[str, float]:
        metrics = self.backward(batch)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._recipe.max_grad_norm).item()
        if not (math.isfinite(metrics["loss"]) and math.isfinite(norm)):
            raise ArmStopped("the loss or its gradient is not finite")
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {**metrics, "grad_norm": norm}

    def save_state(self, folder: Path) -> None:
        tensors = {
            f"{name}/{field}": value.cpu().contiguous()
            for name, parameter in self._parameters.items()
            for field, value in self._optimizer.state[parameter].items()
        }
        save_file(tensors, folder / _STATE_FILE)

    def load_state(self, folder: Path) -> None:
        for key, value in load_file(folder / _STATE_FILE).items():
            name, _, field = key.rpartition("/")
            self._optimizer.state[self._parameters[name]][field] = value.to(self._policy.device, copy=True)

    @torch.no_grad()
    def _frozen_logprobs(self, policy: Policy, episodes: list[Episode], part: MicroBatch) -> torch.Tensor:
        return completion_logprobs(policy, episodes, part, self._recipe.temperature)
