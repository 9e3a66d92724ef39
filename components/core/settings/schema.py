"""What a study file may say. `make docs` writes docs/settings.md from these docstrings."""

import math
import re
from collections import Counter
from datetime import date
from itertools import pairwise, product
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.settings.fields import (
    Count,
    Name,
    NonNegative,
    OneOrMore,
    Positive,
    Settings,
    Whole,
    explain,
    name_from,
    optional,
)
from rlscale.components.core.settings.grading import Grading, Reward, is_judge, with_rewards
from rlscale.components.core.settings.grid import MAX_ARMS, expand_grid
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.spending import Prices, StudyBudget
from rlscale.components.core.settings.template import placeholders
from rlscale.components.core.settings.tools import ToolUse, usual_for_state

_BOXED = "{question}\n\nReason step by step, and put the final answer in \\boxed{}."
STUDY_FORMAT = 1
MAX_TIERS = 100
MAX_SCRATCH_PARAMETERS = 10**9
_PLACES: dict[str, dict[str, Any]] = {
    "gsm8k": {"source": "openai/gsm8k", "subset": "main", "split": "train"},
    "gsm8k-test": {"source": "openai/gsm8k", "subset": "main", "split": "test"},
    "math": {"source": "DigitalLearningGmbH/MATH-lighteval", "split": "train"},
    "math500": {"source": "HuggingFaceH4/MATH-500", "split": "test"},
    "aime2024": {"source": "HuggingFaceH4/aime_2024", "split": "train"},
    "aime2025": {"source": "math-ai/aime25", "split": "test"},
}
_PUZZLE = "{question}\n\nPut the final answer between <answer> and </answer>."
_CHOICE = "{question}\n\nEnd with 'Answer:' and the letter of your choice."


def usual_grading(source: Any, verifier: Any) -> dict[str, str]:
    """Return the prompt and verifier that a source implies, if any."""
    source = str(source.get("source") if isinstance(source, dict) else source)
    if source.startswith("puzzle:"):
        return {"prompt": _PUZZLE, "verifier": "puzzle"}
    if source in _PLACES or any(source == place["source"] for place in _PLACES.values()):
        return {"prompt": _BOXED, "verifier": "math"}
    return {"prompt": _CHOICE} if verifier == "choice" else {}


Unit = Literal["flops", "tokens", "steps", "device_hours"]
Precision = Literal["float32", "bfloat16"]


def store_address(address: str) -> str:
    if "://" in address and not re.fullmatch(r"s3://[\w.-]+(/[^?@]*)?", address):
        raise ValueError("must be a folder or s3://BUCKET/PREFIX, with no credentials in it")
    return address


def _has_question(prompt: str) -> str:
    if "{question}" not in prompt and not placeholders(prompt):
        raise ValueError("must contain {question}, which is where each problem goes, or a column's name in braces")
    return prompt


def _is_function(reference: str) -> str:
    if not is_plugin(reference):
        raise ValueError("must name a function of yours as FILE.py:FUNCTION; the built-in readers need no setting")
    return reference


Prompt = Annotated[str, AfterValidator(_has_question)]


class NamedBySource(Settings):
    """Settings that may be written as just their source, and take their name from it."""

    @model_validator(mode="before")
    @classmethod
    def _fill_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"source": value}
        if isinstance(value, dict) and not value.get("name"):
            return {**value, "name": name_from(str(value.get("source", "")))}
        return value


class Scratch(Settings):
    """A model whose source is `scratch` is a small Llama with random weights and characters as tokens."""

    layers: Annotated[Count, Field(le=1000)] = 2
    """It has this many layers, up to 1,000."""
    width: Annotated[Count, Field(multiple_of=32)] = 64
    """This is its hidden size, a multiple of 32."""
    context: Count = 256
    """It reads at most this many tokens."""
    thinks: bool = False
    """If this is true, it has `<think>` and `</think>` as tokens."""

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if 16 * self.layers * self.width**2 > MAX_SCRATCH_PARAMETERS:
            raise ValueError(f"would have over {MAX_SCRATCH_PARAMETERS:,} parameters; lower layers or width")
        return self


class WarmStart(Settings):
    """A [warm start](recipes.md#warm-start) trains a model on worked solutions before RL, once for all of its arms."""

    steps: Count
    """It takes this many steps."""
    batch: Count = 32
    """Each step trains on this many solutions."""
    lr: Positive = 1e-5
    """This is its learning rate."""


class Model(NamedBySource):
    """Each model is trained with every recipe and seed. One may be written as just its `source`."""

    name: Name
    """It names the model's arms. By default it is the last part of `source`."""
    source: str = Field(min_length=1)
    """This is a name on the Hugging Face Hub, a folder, or `scratch`. A PEFT adapter is merged into its base model.
    Weights must be safetensors, and remote code is never run."""
    revision: str | None = None
    """This picks a branch or a commit on the hub. By default the newest is taken. It is locked at the first run."""
    template: Literal["auto", "chat", "plain"] = "auto"
    """`chat` puts prompts in the model's chat template, and `plain` only adds a newline. `auto` is `chat` if the model
    has a template."""
    scratch: Scratch = Scratch()
    """This shapes a model whose source is `scratch`."""
    warm_start: WarmStart | None = None
    """This adds supervised training before RL."""
    pretraining_flops: Positive | None = None
    """The report compares RL's cost with this cost of pretraining."""
    pretraining_tokens: Positive | None = None
    """If the FLOPs of pretraining are not given, they are worked out from this many tokens."""
    template_arguments: dict[str, JsonValue] = optional({})
    """These are passed to the chat template, as in `{enable_thinking: false}`. One that it does not use is refused."""
    template_date: date = optional(date(2025, 1, 1))
    """A template that prints the date prints this one, so that prompts never change."""
    recipe: dict[str, JsonValue] = optional({})
    """These settings take the place of every recipe's own for this model, as in `{lr: 5e-7}`."""

    def own_version_of(self, recipe: Recipe) -> Recipe:
        if not self.recipe:
            return recipe
        if self.recipe.keys() & {"name", "algorithm"}:
            raise ValueError(f"the recipe of model '{self.name}' cannot set name or algorithm; list those in recipes")
        settings = dict(recipe)
        for key, value in self.recipe.items():
            if isinstance(value, dict) and isinstance(settings.get(key), Settings | dict):
                value = dict(settings[key]) | value
            settings[key] = value
        try:
            return Recipe.model_validate(settings)
        except ValidationError as error:
            raise ValueError(f"in the recipe of model '{self.name}': {explain(error, Recipe).rstrip('.')}") from None


class Columns(Settings):
    """The [usual names](data.md#readers) of columns are found without this. `a.b` reaches into a nested column."""

    question: str | None = None
    """This column holds the question."""
    answer: str | None = None
    """This column holds the right answer."""
    trace: str | None = None
    """This column holds a worked solution, for a warm start."""


class Source(Settings):
    """A source says where problems come from. It may be written as just its `source`."""

    source: str = Field(min_length=1)
    """This is a hub data set, a [file or folder](data.md), or a [preset, generator or function](environments.md)."""
    subset: str | None = None
    """This picks a subset of a hub data set or a folder."""
    split: str = "train"
    """This picks a split of a hub data set or a folder."""
    revision: str | None = None
    """This picks a branch or a commit of a hub data set. It is locked at the first run."""
    columns: Columns = Columns()
    """This names the columns, if they do not have the usual names."""
    limit: Count | None = None
    """At most this many rows are read. A generator draws 10,000 unless this is set."""
    options: dict[str, Any] = {}
    """These are passed to a generator or to your function."""
    reader: Annotated[str, AfterValidator(_is_function)] | None = optional(None)
    """This names [your function](data.md#readers) that reshapes each row, as `FILE.py:FUNCTION`."""
    encoding: str | None = optional(None)
    """Text files are read in this encoding, such as `cp1250`. By default it is worked out from each file."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        value = {"source": value} if isinstance(value, str) else value
        place = isinstance(value, dict) and _PLACES.get(str(value.get("source")))
        return {**place, **value, "source": place["source"]} if place else value


class Screen(Settings):
    """A [difficulty filter](data.md#decontamination-and-the-difficulty-filter) drops training problems by how the base
    model does on them."""

    samples: Annotated[Count, Field(ge=2)] = 8
    """The base model tries each problem this many times."""
    drop: OneOrMore[Literal["always", "never"]] = ["always", "never"]
    """Problems are dropped if it solves them `always`, `never`, or either."""


class Environment(NamedBySource, ToolUse, Source):
    """An [environment](environments.md) is some problems, how they are prompted, and the verifier that grades
    answers."""

    name: Name
    """Suites and stages refer to the environment by this. By default it is the last part of `source`."""
    prompt: Prompt = "{question}"
    """This is the user's message, in which [any column](data.md#prompts) may stand in braces."""
    system: str | None = None
    """This system message takes the place of the data's own."""
    verifier: str = "math"
    """This [verifier](environments.md) grades the answers. It may be a list with weights, or your own as
    `FILE.py:FUNCTION`."""
    strict_verifier: str | None = None
    """This one gives the scores of the environment's suites, while `verifier` gives the rewards. The gap between the
    two shows reward hacking."""
    held_out: Whole = 256
    """This many problems are kept from training, for the suites."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are dropped. Without this, a prompt that does not fit the model's context is refused."""
    weight: Positive = 1.0
    """In a mixture, each environment gives training prompts in proportion to this."""
    correct_from: float = 1.0
    """A sample counts as correct if its reward is at least this."""
    decontaminate: Literal["auto", "exact", "n-gram"] = "auto"
    """This says how training problems are matched against the suites'. `auto` is `exact` for generated problems, and
    otherwise `n-gram`."""
    filter: Screen | None = None
    """This drops problems that are too easy or too hard."""
    rewards: list[Reward] = optional([])
    """A list under `verifier` is stored here. You need not write it yourself."""

    @model_validator(mode="before")
    @classmethod
    def _fill_grading(cls, value: Any) -> Any:
        value = {"source": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        value = with_rewards(usual_for_state(value) | value)
        return {**usual_grading(value, value.get("verifier")), **value}

    @property
    def verifiers(self) -> list[str]:
        """The names of all that make up the reward, with the one that decides correctness first."""
        return list(dict.fromkeys([self.verifier, *(each.name for each in self.rewards)]))


class Suite(Settings):
    """A suite is the problems and the sampling with which each checkpoint is scored. The first suite is the main
    one."""

    name: Name = "held-out"
    """Results show the suite under this name."""
    environment: str | None = None
    """This environment gives the held-out problems, the prompt and the verifier. If it is left out in a mixture, each
    environment gets a suite `NAME-ENVIRONMENT`, and a suite with `data` takes the first."""
    data: Source | None = None
    """These problems are used in place of the held-out ones."""
    prompt: Prompt | None = None
    """This takes the place of the environment's prompt."""
    verifier: str | None = None
    """This takes the place of the environment's verifier."""
    problems: Count | None = None
    """At most this many problems are used."""
    chance: Annotated[NonNegative, Field(lt=1)] | None = None
    """This is the score of a blind guess. By default the verifier works it out."""
    samples: Count = 4
    """Each problem is sampled this many times."""
    temperature: NonNegative = 1.0
    """Samples are drawn at this temperature, and 0 is greedy."""
    max_new_tokens: Count | None = None
    """A sample is cut off at this length. By default it is the recipe's limit, or the longest of any of its stages."""
    top_p: Annotated[Positive, Field(le=1)] = optional(1.0)
    """Only the likeliest tokens that make up this share are sampled."""
    top_k: Whole = optional(0)
    """Only this many of the likeliest tokens are sampled, and 0 keeps all."""
    max_turns: Count | None = optional(None)
    """An [agent](agents.md) gets at most this many turns. By default it is the environment's limit."""
    unseen: bool = optional(False)
    """Set this to true to state that [another trainer](checkpoints.md) never trained on the held-out problems."""


class Tiers(Settings):
    """Tiers are the totals of compute that each arm trains up to. Give either `budgets`, or `first`, `factor` and
    `count`."""

    unit: Unit
    """The tiers are counted in this. Tokens are those of every sample's prompt and completion, with any tools'
    replies."""
    budgets: OneOrMore[Positive] | None = None
    """These are the running totals, in rising order. There may be 100."""
    first: Positive | None = None
    """This is the first tier's total."""
    factor: Positive | None = None
    """Each tier's total is this many times the one before."""
    count: Annotated[Count, Field(le=MAX_TIERS)] | None = None
    """There are this many tiers."""

    @property
    def ladder(self) -> list[float]:
        if self.budgets is not None:
            return self.budgets
        assert self.first and self.factor and self.count
        # Rounded so that 100 * 1.1 is 110 steps and not a hair more.
        return [float(f"{self.first * self.factor**index:.12g}") for index in range(self.count)]

    @property
    def last_step(self) -> int:
        """The top tier's end, for tiers in steps."""
        return math.ceil(self.ladder[-1])

    @property
    def last_ratio(self) -> float:
        """The factor by which the ladder is taken to go on past its top."""
        ladder = self.ladder
        return ladder[-1] / ladder[-2] if len(ladder) > 1 else 2.0

    @model_validator(mode="after")
    def _rises(self) -> Self:
        series = (self.first, self.factor, self.count)
        if any(series) if self.budgets else not all(series):
            raise ValueError("give either budgets, or all of first, factor and count")
        try:
            ladder = self.ladder
        except OverflowError:
            ladder = [math.inf]
        if len(ladder) > MAX_TIERS or math.isinf(ladder[-1]):
            raise ValueError(f"give at most {MAX_TIERS} tiers, each of a finite size")
        for lower, higher in pairwise(ladder):
            if higher <= lower:
                raise ValueError(
                    f"must rise, but {higher:g} follows {lower:g}. Each budget is the total so far: "
                    "list them in rising order, or use a factor above 1"
                )
        return self


class Checkpoints(Settings):
    """By default, steps 1, 2, 3, 4, 6, 8, 11, 16 and so on are evaluated, and so is the end of each tier."""

    first_step: Count = 1
    """This is the first trained step that is evaluated."""
    per_doubling: Annotated[Positive, Field(ge=0.1, le=100)] = 2.0
    """This many checkpoints are evaluated each time that the steps double."""
    every_minutes: Positive = 30.0
    """A state to resume from is stored at least this often."""
    keep_states: Count = 2
    """Each arm keeps this many optimizer states."""


class Probes(Settings):
    """Probes sample the main suite further for the [analyses](analyses.md), with the base model and at each tier's
    end."""

    samples: Annotated[Count, Field(ge=2)] | None = None
    """Each problem is sampled this many times, for pass@k and majority votes."""
    budgets: OneOrMore[Whole] | None = None
    """Thinking is cut off at each of these numbers of tokens."""
    budget_samples: Count = 4
    """This many samples of each problem are cut at each budget."""
    force: str = "\n\nFinal answer: \\boxed{"
    """This text is put in at the cut, after `</think>` if a thought is open."""
    answer_tokens: Count = 32
    """After the cut, the model has this many tokens to answer."""
    problems: Count | None = None
    """Only this many of the suite's first problems are probed."""
    text: str | None = None
    """Log-loss is measured on this text file, or with `traces` on the suite's worked solutions."""
    turns: OneOrMore[Count] | None = optional(None)
    """An [agent](agents.md#how-it-scales) is evaluated again with each of these lower limits on turns."""


class Decay(Settings):
    """A [decay](recipes.md#learning-rate-decay) is a side branch from a tier's end, over which the learning rate falls
    towards 0."""

    share: Annotated[Positive, Field(le=1)] = 0.2
    """It is as long as this share of the steps so far."""
    tiers: OneOrMore[Count] | None = None
    """These tiers get one, counted from 1. By default all do."""


class Study(Settings):
    """Every model is trained with every recipe and seed, and each such run is an arm."""

    format: Literal[1] = 1
    """This is the version of the file's format."""
    name: Name
    """It names the study's store and its MLflow experiment. By default it is the file's name, so [two
    files](store.md#two-studies-with-one-name) may need one."""
    models: OneOrMore[Model]
    """These are the models to train."""
    environments: OneOrMore[Environment]
    """These are the problems to train on."""
    recipes: OneOrMore[Recipe] = [Recipe()]
    """These are the ways to train."""
    grid: dict[str, JsonValue] = Field({}, exclude=True)
    """Each recipe or model is made once for [every combination](budgets.md#grids) of these values. A loaded study has
    them spelt out, and an empty grid."""
    varied: list[str] = optional([])
    """The results name the [best value](budgets.md#which-setting-matters) of each of these settings. A grid adds its
    own keys."""
    seeds: OneOrMore[Whole] = [0]
    """Each seed sets the order of the problems and all sampling in training."""
    tiers: Tiers
    """These say how far to train."""
    suites: OneOrMore[Suite] = Field([Suite()], validate_default=True)
    """These say how checkpoints are scored."""
    precision: Precision = "float32"
    """The arithmetic is done in this type. Weights and the optimizer stay in float32."""
    checkpoints: Checkpoints = Checkpoints()
    """These say which steps are evaluated and kept."""
    hardware: Hardware = Hardware()
    """This says where the work runs."""
    grading: Grading = Grading()
    """This limits the verifiers, and lists any judges."""
    probes: Probes = Probes()
    """These add sampling for the report's analyses."""
    prices: Prices = Prices()
    """These turn FLOPs into hours and money."""
    store: Annotated[str, AfterValidator(store_address)] | None = None
    """The study is kept under its name in this folder or `s3://BUCKET/PREFIX`. By default that is `RLSCALE_STORE`, or
    else `store` in `RLSCALE_HOME`."""
    budget: StudyBudget | None = optional(None)
    """This is a total for the whole study, within which weak arms are parked."""
    stop_on_collapse: bool | None = optional(None)
    """This says whether an arm stops once its score has [collapsed](budgets.md#collapses). By default it does only in a
    study with a budget."""
    decay: Decay | None = optional(None)
    """This also measures what a tier would score with its learning rate decayed."""

    @property
    def stops_on_collapse(self) -> bool:
        return self.budget is not None if self.stop_on_collapse is None else self.stop_on_collapse

    @property
    def decayed_tiers(self) -> list[int]:
        every = range(1, len(self.tiers.ladder) + 1)
        return [tier for tier in every if self.decay and tier in (self.decay.tiers or every)]

    @model_validator(mode="before")
    @classmethod
    def _spell_out_grid(cls, value: Any) -> Any:
        # Before a recipe takes its algorithm's settings, so that a grid can vary the algorithm too.
        return expand_grid(value) if isinstance(value, dict) and "grid" in value else value

    @model_validator(mode="after")
    def _varies_settings(self) -> Self:
        for key in self.varied:
            if key.partition(".")[0] not in ("recipes", "models") or not key.partition(".")[2]:
                raise ValueError(f"'{key}' cannot be in varied; name a setting of recipes or models, as in recipes.lr")
        return self

    @field_validator("suites")
    @classmethod
    def _one_for_each_environment(cls, suites: list[Suite], info: ValidationInfo) -> list[Suite]:
        """A mixture is scored apart for each environment, unless a suite names its own."""
        environments = info.data.get("environments", [])
        scored = [each.name for each in environments if each.held_out]
        apart = []
        for suite in suites:
            if len(environments) == 1 or not scored or suite.environment or suite.data:
                apart.append(suite)
                continue
            for name in scored:
                apart.append(suite.model_copy(update={"name": f"{suite.name}-{name}"[:60], "environment": name}))
        return apart

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (arms := len(self.models) * len(self.recipes) * len(self.seeds)) > MAX_ARMS:
            raise ValueError(
                f"models, recipes and seeds make {arms:,} arms, past the limit of {MAX_ARMS:,}; list fewer"
            )
        groups = ("models", "environments", "recipes", "suites")
        names = {f"names in {group}": [item.name for item in getattr(self, group)] for group in groups}
        if self.grading.judges:
            names["names in grading.judges"] = [judge.name for judge in self.grading.judges]
        for what, values in {"seeds": self.seeds, **names}.items():
            [(value, count)] = Counter(values).most_common(1)
            if count > 1:
                raise ValueError(f"two {what} are both '{value}'; make each one different")
        for suite in self.suites:
            if self.environment_of(suite).held_out == 0 and suite.data is None:
                raise ValueError(f"suite '{suite.name}' has no problems; set held_out above 0 or give it data")
            if suite.max_turns and not any(each.has_tools for each in self.environments):
                raise ValueError(f"suite '{suite.name}' sets max_turns, but no environment has tools; remove it")
        for environment in self.environments:
            is_judged = is_judge(environment.verifier) and self.grading.judge(environment.verifier).reward_model
            if is_judged and "correct_from" not in environment.model_fields_set:
                raise ValueError(
                    f"a reward model's scores have no fixed scale, so set correct_from of '{environment.name}' "
                    "to the lowest score that counts as correct"
                )
        for model, recipe in product(self.models, self.recipes):
            self._check_stages(model.own_version_of(recipe))
        if any(recipe.command for recipe in self.recipes):
            self._check_for_commands()
        if self.decay and max(self.decay.tiers or [0]) > len(self.tiers.ladder):
            raise ValueError(f"decay.tiers counts tiers, so each must be from 1 to {len(self.tiers.ladder)}")
        if self.budget and self.budget.money and not self.prices.gpu_hour:
            raise ValueError("a budget in money needs the price of a device-hour; set prices.gpu_hour")
        return self

    def _check_for_commands(self) -> None:
        if self.tiers.unit != "steps":
            raise ValueError("a command is stopped and started by its steps, so set tiers.unit to steps")
        if self.decay:
            raise ValueError("a command sets its own learning rate, so remove decay")
        if self.hardware.launcher == "ray":
            raise ValueError("a command runs with the launcher local or slurm; it may start Ray itself")
        if any(each.weight != 1 for each in self.environments):
            raise ValueError("a command gets all environments' problems in one file, so remove their weights")

    def _check_stages(self, recipe: Recipe) -> None:
        weights = {each.name: each.weight for each in self.environments}
        for number, stage in enumerate(recipe.stages, 1):
            where = f"stage {number} of recipe '{recipe.name}'"
            if "unit" not in stage.model_fields_set and self.tiers.unit != "steps":
                raise ValueError(f"{where} needs a unit, since the tiers are not in steps: steps, tokens or flops")
            if stage.decay_steps:
                raise ValueError(f"{where} cannot decay, or a tier would be no prefix of the next; set decay instead")
            if unknown := sorted(stage.mixture.keys() - weights.keys()):
                raise ValueError(f"{where} names environment '{unknown[0]}'; choose from: {', '.join(weights)}")
            weights |= stage.mixture
            if not any(weights.values()):
                raise ValueError(f"{where} leaves no environment to train on; give one a weight above 0")

    def grades_as_in_training(self, suite: Suite) -> bool:
        """Say whether a suite has its environment's verifier, and so that environment's strict one too."""
        return suite.verifier in (None, self.environment_of(suite).verifier)

    def environment_of(self, suite: Suite) -> Environment:
        for environment in self.environments:
            if suite.environment in (None, environment.name):
                return environment
        names = ", ".join(environment.name for environment in self.environments)
        raise ValueError(f"suite '{suite.name}' names environment '{suite.environment}'; choose from: {names}")
