"""A recipe is data: an advantage, an objective, a normaliser and filters. docs/recipes.md gives the sources."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from rlscale.components.core.errors import suggest
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.settings.command import BATCH, check_placeholders
from rlscale.components.core.settings.fields import (
    Count,
    Name,
    NonNegative,
    OneOrMore,
    Positive,
    Settings,
    Whole,
    optional,
)

Share = Annotated[NonNegative, Field(le=1)]

MAX_STAGES = 100
OF_A_COMMAND = {"name", "command", "options", "merge", "working_folder", *BATCH}
PARTS = {
    "advantage": ("group_std", "group_mean", "leave_one_out", "batch_std", "gae"),
    "objective": ("clip", "sequence_clip", "cispo", "reinforce"),
}
# What each paper changes from GRPO. Sizes and learning rates depend on the model, and are left to the study.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": "gae", "normaliser": "token", "kl": 0.05, "kl_in": "reward", "epochs": 4},
    "dr_grpo": {"advantage": "group_mean", "normaliser": "constant", "kl": 0},
    "dapo": {
        "normaliser": "token",
        "clip_high": 0.28,
        "kl": 0,
        "equal_groups": "refill",
        "overlong_share": 0.2,
        "updates_per_batch": 16,
    },
    "rloo": {
        "advantage": "leave_one_out",
        "objective": "reinforce",
        "normaliser": "sequence",
        "kl": 0.03,
        "kl_in": "reward",
    },
    "gspo": {"objective": "sequence_clip", "clip_low": 3e-4, "clip_high": 4e-4, "kl": 0, "updates_per_batch": 4},
    "scalerl": {
        "advantage": "batch_std",
        "objective": "cispo",
        "normaliser": "prompt",
        "kl": 0,
        "old_policy": "sampler",
        "equal_groups": "drop",
        "retire_at": 0.9,
        "interrupt": {},
        "fp32_head": True,
        "staleness": 8,
        "adam_epsilon": 1e-15,
        "weight_decay": 0.01,
    },
}


class Critic(Settings):
    """PPO's critic is a copy of the model with a value head and an optimizer of its own."""

    lr: Positive | None = None
    """This is its learning rate. By default it is the recipe's."""
    gamma: Share = 1.0
    """Later rewards are discounted by this for each token."""
    gae_lambda: Share = 0.95
    """This is the lambda of generalised advantage estimation."""
    clip: Positive = 0.2
    """An update clips the change in a value to this."""


class Lora(Settings):
    """With LoRA, only an adapter is trained and stored. `rlscale export` merges it into the model."""

    rank: Count = 16
    """This is the adapter's rank."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by this, divided by the rank."""
    targets: OneOrMore[str] = ["all-linear"]
    """The modules with these names get an adapter."""


class Interrupt(Settings):
    """Thinking that is still going on at a random share of `max_new_tokens` is ended for the model."""

    earliest: Share = 0.71
    """That share is at least this."""
    latest: Share = 0.86
    """That share is at most this."""
    text: str = "\nTime is up, so I will give my final answer now.\n"
    """This text ends the thinking. It is not trained on."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.earliest > self.latest:
            raise ValueError("earliest must not be above latest")
        return self


class Stage(Settings):
    """A [stage](recipes.md#stages) changes an arm's training from the first step after its compute has reached `at`."""

    at: NonNegative
    """The stage begins at this running total."""
    unit: Literal["steps", "tokens", "flops"] = "steps"
    """`at` is counted in this. It may be left out only if the tiers are in steps."""
    lr: Positive | None = None
    """This replaces the learning rate."""
    prompts_per_step: Count | None = None
    """This replaces the number of prompts in a step."""
    samples_per_prompt: Count | None = None
    """This replaces the number of samples for a prompt."""
    max_new_tokens: Count | None = None
    """This replaces the limit on an answer's length."""
    mixture: dict[str, NonNegative] = {}
    """These are new weights, by the environments' names. A weight of 0 leaves one out, and with `at: 0` it does so from
    the start."""
    reset_reference: bool = False
    """If this is true, the KL penalty is measured from this checkpoint on."""
    reset_optimizer: bool = False
    """If this is true, Adam starts again, with no new warm-up."""
    decay_steps: Count | None = optional(None)
    """Only the side branches that a study's `decay` makes have this. Do not set it."""

    @property
    def sampling(self) -> dict[str, int]:
        return self.model_dump(include={"prompts_per_step", "samples_per_prompt", "max_new_tokens"}, exclude_none=True)

    @property
    def settings(self) -> dict[str, float]:
        """The recipe's settings that the stage changes."""
        return {**self.sampling, **({"lr": self.lr} if self.lr else {})}

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.model_dump(exclude={"at", "unit"}, exclude_defaults=True):
            raise ValueError("changes nothing; give it a setting such as max_new_tokens or lr, or remove it")
        return self


class Recipe(Settings):
    """A [recipe](recipes.md) is an RL algorithm and its settings. The defaults here are GRPO's, and `algorithm` changes
    some of them."""

    name: Name = "grpo"
    """It names the recipe's arms. By default it is the algorithm's name."""
    algorithm: Literal["grpo", "ppo", "dr_grpo", "dapo", "rloo", "gspo", "scalerl"] = "grpo"
    """The recipe starts from this algorithm's settings."""
    lr: Positive = 1e-6
    """This is AdamW's learning rate, which stays constant after the warm-up."""
    warmup_steps: Whole = 0
    """The learning rate rises linearly over this many steps."""
    weight_decay: NonNegative = 0.0
    """This is AdamW's weight decay."""
    adam_epsilon: Positive = 1e-8
    """This is AdamW's epsilon."""
    max_grad_norm: Positive = 1.0
    """The gradient's norm is clipped to this."""
    prompts_per_step: Count = 8
    """Each step trains on this many prompts."""
    samples_per_prompt: Count = 8
    """Each prompt is sampled this many times, and its samples are one group."""
    max_new_tokens: Count = 256
    """A sample is cut off at this length."""
    temperature: Positive = 1.0
    """Samples are drawn at this temperature. There is no top-k or top-p, which would make the sampler differ from the
    trainer."""
    updates_per_batch: Count = 1
    """A step's samples are split into this many updates. With one on-policy update, no clip ever acts."""
    epochs: Count = 1
    """A step's samples are trained on this many times."""
    staleness: Annotated[Whole, Field(le=64)] = 0
    """A batch is sampled this many steps before it is trained on."""

    reward: Literal["verifier", "random"] = "verifier"
    """With `random`, each reward is the toss of a fair coin, which makes a control arm."""
    advantage: str = "group_std"
    """`group_mean` is the reward less its group's mean. `group_std` divides that by the group's deviation, and
    `batch_std` by the deviation of all centred rewards. There are also `leave_one_out`, `gae` and [your
    own](recipes.md#your-own-parts)."""
    objective: str = "clip"
    """This is `clip`, `sequence_clip`, `cispo`, `reinforce` or [your own](recipes.md#your-own-parts)."""
    normaliser: Literal["sample", "token", "prompt", "constant", "sequence"] = "sample"
    """This sets [how much each token weighs](recipes.md#normalisers) in the loss."""
    clip_low: Annotated[Positive, Field(le=1)] = 0.2
    """The probability ratio is clipped from below at 1 less this."""
    clip_high: Positive = 0.2
    """The probability ratio is clipped from above at 1 plus this."""
    ratio_cap: Positive = 5.0
    """The objective `cispo` caps the ratio at this."""
    old_policy: Literal["trainer", "sampler"] = "trainer"
    """The ratio is taken against the `trainer` before the batch's first update, or against the `sampler`."""
    importance_cap: NonNegative | None = None
    """Each token is weighted by the trainer's probability over the sampler's, up to this cap, and 0 turns that off. By
    default it is 2 [where the two differ](recipes.md#when-the-sampler-differs-from-the-trainer): with `staleness`, or
    in bfloat16."""
    kl: NonNegative = 0.04
    """This weighs the penalty for moving away from the starting model. Above 0, a second copy of the model is held."""
    kl_in: Literal["loss", "reward"] = "loss"
    """The penalty is the k3 estimate in the `loss`, or the log-ratio in the `reward`."""

    equal_groups: Literal["keep", "drop", "refill"] = "keep"
    """A group whose rewards are all equal teaches nothing. `drop` leaves it out of the loss and its denominator, and
    `refill` samples others in its place."""
    max_refill: Count = 20
    """Refilling samples at most this many more batches."""
    retire_at: Annotated[Positive, Field(le=1)] | None = None
    """A problem is not drawn again once this share of its samples has been right."""
    overlong_share: Share = 0.0
    """A penalty for length rises over this last share of `max_new_tokens`."""
    overlong_penalty: NonNegative = 0.5
    """That penalty rises to this. DAPO's 1, on rewards of -1 and 1, is 0.5 on ours."""
    interrupt: Interrupt | None = None
    """This ends thinking that runs too long."""

    fp32_head: bool = False
    """If this is true, the output head computes in float32, in the trainer and in the sampler."""
    lora: Lora | None = None
    """This trains an adapter instead of the whole model."""
    critic: Critic = Critic()
    """This applies if the advantage is `gae`."""
    stages: Annotated[list[Stage], Field(max_length=MAX_STAGES)] = optional([])
    """These change settings at stated points of the run."""

    command: Annotated[list[str], Field(min_length=1)] | None = optional(None)
    """These words start [your own trainer](own-trainer.md), in place of the built-in one. Beside them, only
    `prompts_per_step`, `samples_per_prompt` and `max_new_tokens` may be set."""
    options: dict[str, StrictBool | StrictInt | StrictFloat | str] = optional({})
    """Each of these fills a placeholder of the same name in the command."""
    merge: list[str] = optional([])
    """These words turn the shards in `{checkpoint}` into safetensors, if the trainer saves nothing else."""
    working_folder: str | None = optional(None)
    """The command starts in this folder. By default it is the study file's."""

    def after(self, begun: Sequence[Stage]) -> Self:
        """Return the recipe as it stands once these of its stages have begun, without the later ones."""
        changed = {name: value for stage in begun for name, value in stage.settings.items()}
        return self.model_copy(update={**changed, "stages": list(begun)})

    @property
    def in_each_stage(self) -> list[Self]:
        return [self.after(self.stages[:count]) for count in range(len(self.stages) + 1)]

    @property
    def longest_answer(self) -> int:
        """The highest limit on length in any stage."""
        return max([self.max_new_tokens, *(stage.max_new_tokens or 0 for stage in self.stages)])

    @property
    def corrects_for_sampler(self) -> bool:
        """Say whether the loss allows for samples that were drawn from another policy than the trainer's."""
        return bool(self.importance_cap) or self._has_ratio_to_sampler

    @property
    def _has_ratio_to_sampler(self) -> bool:
        return self.old_policy == "sampler" and self.objective != "reinforce"

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def fewest_samples(self) -> int:
        """The least that must be left of a group for it to have a baseline, which a critic gives even to one sample."""
        return 1 if self.has_critic else min(self.samples_per_prompt, 2)

    @property
    def scores_old_policy(self) -> bool:
        """Say whether the trainer scores a batch in a pass of its own before the first update."""
        reuses_batch = self.updates_per_batch * self.epochs > 1
        return self.old_policy == "trainer" and (reuses_batch or (self.kl > 0 and self.kl_in == "reward"))

    @model_validator(mode="before")
    @classmethod
    def _start_from_algorithm(cls, value: Any) -> Any:
        value = {"algorithm": value} if isinstance(value, str) else value
        if not isinstance(value, dict) or str(algorithm := value.get("algorithm", "grpo")) not in ALGORITHMS:
            return value
        if isinstance(value.get("command"), str):
            raise ValueError("command must be a list of words, as in [python, train.py], since no shell reads it")
        preset = {"name": "command" if value.get("command") else algorithm, **ALGORITHMS[algorithm]}
        if isinstance(prompts := value.get("prompts_per_step", 8), int):
            preset["updates_per_batch"] = math.gcd(preset.get("updates_per_batch", 1), prompts)
        return preset | value

    @model_validator(mode="after")
    def _has_one_trainer(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        if not self.command:
            if stray := sorted(given & {"options", "merge"}):
                raise ValueError(f"{stray[0]} goes with a command; add one, or remove it")
            return self
        if stray := sorted(given - OF_A_COMMAND):
            raise ValueError(
                f"{stray[0]} is a setting of the built-in trainer, which this recipe's command replaces; put it in "
                f"options, and {{{stray[0]}}} in the command"
            )
        check_placeholders(self.command, self.merge, self.options)
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for part, names in PARTS.items():
            if (name := getattr(self, part)) not in names and not is_plugin(name):
                raise ValueError(
                    f"there is no {part} '{name}'. {suggest(name, names)} Name your own as FILE.py:FUNCTION"
                )
        if any(a.unit != b.unit or a.at >= b.at for a, b in pairwise(self.stages) if not b.decay_steps):
            raise ValueError("list the stages in one unit, with each one's `at` above the one before")
        staged = self.in_each_stage if self.stages else [self]
        if not self.kl and any(stage.reset_reference for stage in self.stages):
            raise ValueError("with kl: 0 there is no reference model to reset; set kl, or remove reset_reference")
        if any(each.prompts_per_step % self.updates_per_batch for each in staged):
            raise ValueError("updates_per_batch must divide prompts_per_step; change one of them")
        compares_samples = self.advantage in PARTS["advantage"] and not self.has_critic
        has_lone_samples = any(each.samples_per_prompt == 1 for each in staged)
        if has_lone_samples and (compares_samples or self.equal_groups != "keep"):
            raise ValueError("samples_per_prompt must be 2 or more, since this recipe compares a prompt's samples")
        if self.importance_cap and self._has_ratio_to_sampler:
            raise ValueError(
                "with old_policy: sampler the ratio already corrects for the sampler; remove importance_cap"
            )
        return self
