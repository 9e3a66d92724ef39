"""How answers are graded: several verifiers with weights, the models that judge, and the limits on the processes."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.settings.fields import (
    Count,
    Name,
    NonNegative,
    Positive,
    Settings,
    as_list,
    optional,
    plain_url,
)

ANY_REVISION = "any"


class Reward(Settings):
    """Each item of a list under `verifier` is one of [several rewards](environments.md#several-rewards), whose weighted
    sum is trained on."""

    name: str
    """This is the verifier's name."""
    weight: float = 1.0
    """Its reward is multiplied by this."""
    score: bool = False
    """If this is true, it decides what is correct. Of several that do, the first that applies to a sample decides."""


def with_rewards(environment: dict[str, Any]) -> dict[str, Any]:
    """Move a list of verifiers to `rewards`, and leave in `verifier` the one that decides what is correct."""
    written = environment.get("verifier")
    is_list = isinstance(written, list | dict)
    listed = written if is_list else environment.get("rewards")
    if not (is_list or listed):
        return environment
    items: list[Any] = listed if isinstance(listed, list) else [listed]
    items = [{"name": each} if isinstance(each, str) else each for each in items]
    items = [each.model_dump(exclude_unset=True) if isinstance(each, Reward) else each for each in items]
    if not items or not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in items):
        raise ValueError("write each verifier of a list as its name, or as {name: NAME, weight: NUMBER}")
    if len({each["name"] for each in items}) < len(items):
        raise ValueError("a verifier is listed twice; list it once, with the sum of the weights")
    judges = [each for each in items if each["name"].partition(":")[0] != "format" and each.get("score") is not False]
    built_in = [each for each in judges if not is_plugin(each["name"])]
    scoring = [each for each in items if each.get("score")] or built_in[:1] or judges
    if not scoring or (len(scoring) > 1 and not scoring[0].get("score")):
        raise ValueError("say which verifier of the list decides what is correct, as in {name: NAME, score: true}")
    if not is_list and written not in (None, scoring[0]["name"]):
        raise ValueError("give verifier or rewards, not both")
    rewards = [{**each, "score": each in scoring} for each in items]
    return {**environment, "verifier": scoring[0]["name"], "rewards": rewards}


def is_judge(verifier: str) -> bool:
    """Say whether a verifier's name is `judge`, which is the study's first, or `judge/NAME`."""
    return bool(re.fullmatch(r"judge(/[\w.-]+)?", verifier))


def _endpoint(url: str) -> str:
    address, mark, query = url.partition("?")
    if mark and not re.fullmatch(r"api-version=[\w.-]+", query):
        raise ValueError("can have no query but Azure's ?api-version=VERSION; put a key in key_variable's variable")
    return plain_url(address).removesuffix("/chat/completions") + mark + query


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z][A-Z0-9_]{0,63}", name):
        raise ValueError("must be the name of an environment variable, such as OPENAI_API_KEY, and not the key itself")
    return name


class Judge(Settings):
    """A [judge](judges.md) is a rubric that is sent to an OpenAI-compatible endpoint, or else a reward model that runs
    here."""

    name: Name = "judge"
    """The verifier `judge/NAME` picks this judge."""
    url: Annotated[str, AfterValidator(_endpoint)] | None = None
    """This is the endpoint, which usually ends in `/v1`. An Azure deployment's ends in `?api-version=VERSION`."""
    model: str | None = None
    """The endpoint is asked for this model."""
    rubric: str | None = None
    """This tells the judge what to grade by."""
    scale: Annotated[Count, Field(le=100)] = 1
    """The judge gives a whole number from 0 to this, and the reward is that number divided by this."""
    explain: bool = True
    """If this is true, the judge gives a reason before its score."""
    show_answer: bool = True
    """If this is true, the judge is shown the row's answer, where it has one."""
    request: dict[str, JsonValue] = {}
    """These fields are added to each request. `null` removes one, as in `{response_format: null}` for a server without
    JSON schemas."""
    key_variable: Annotated[str, AfterValidator(_variable_name)] = "JUDGE_API_KEY"
    """This environment variable holds the key. Set it wherever training runs, since the key is never stored."""
    concurrency: Annotated[Count, Field(le=1024)] = 16
    """One arm has at most this many requests under way, shared among its ranks."""
    attempts: Annotated[Count, Field(le=20)] = 5
    """A sample is tried at most this many times. A rate limit uses up none of them."""
    seconds: Annotated[Positive, Field(le=86_400)] = 120.0
    """One try may take this long, from its start to the end of the reply."""
    input_price: NonNegative = 0.0
    """A million tokens of input cost this much."""
    output_price: NonNegative = 0.0
    """A million tokens of output cost this much."""

    reward_model: str | None = None
    """This is the hub name or folder of a reward model, in place of `url`, `model` and `rubric`."""
    revision: str | None = None
    """This picks the reward model's branch or commit, which is locked at the first run. An endpoint is asked for this
    in place of `model`, to [keep to one version](judges.md#when-a-judge-changes)."""
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    """The reward model runs on this device, such as `cuda:0`."""

    def money(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * self.input_price + output_tokens * self.output_price) / 1e6

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        endpoint = (self.url, self.model, self.rubric)
        if any(endpoint) if self.reward_model else not all(endpoint):
            raise ValueError("give a judge either url, model and rubric, or a reward_model")
        if reserved := self.request.keys() & {"model", "messages", "stream", "n"}:
            raise ValueError(f"request cannot set {', '.join(sorted(reserved))}; remove it")
        for name in ("max_tokens", "max_completion_tokens"):
            if not isinstance(self.request.get(name), int | float | None):
                raise ValueError(f"request.{name} must be a number, or null for no limit")
        return self


class Grading(Settings):
    """These settings limit the processes that [grade answers](environments.md#grading)."""

    workers: Count | None = None
    """This many processes grade. By default there is one for each core, up to 16."""
    seconds: Annotated[Positive, Field(le=86_400)] = 10.0
    """Grading one answer may take this long. With a `code` verifier, a change starts a new arm."""
    memory_mb: Annotated[Count, Field(ge=64)] = 512
    """One process of a graded program may use this much. With a `code` verifier, a change starts a new arm."""
    max_failure_share: Annotated[NonNegative, Field(le=1)] = 0.25
    """The run stops if more than this share of answers time out or crash the verifier."""
    sandbox: bool = True
    """Set this to false to run the model's programs without a sandbox."""
    max_check_share: Annotated[NonNegative, Field(le=1)] = optional(0.25)
    """A study is refused if more than this share of rows fail the [check before a
    run](environments.md#the-check-before-a-run). With 1 it never is."""
    judges: Annotated[list[Judge], BeforeValidator(as_list)] = optional([])
    """These models grade answers, for the verifier `judge`."""

    def judge(self, verifier: str) -> Judge:
        """Return the settings of the judge that a verifier's name stands for."""
        wanted = verifier.partition("/")[2]
        for judge in self.judges:
            if wanted in ("", judge.name):
                return judge
        fix = suggest(wanted, (each.name for each in self.judges)) if self.judges else "Add one to grading.judges."
        raise UserError(f"The verifier {verifier} names no judge of the study. {fix}")
