"""Reading what earlier releases stored. This module knows how an old store differs from a new one.

A record is upgraded in memory each time that it is read, after its checksum has been checked. Reading rewrites nothing.
Whatever is written has today's format, which an earlier release refuses before it looks inside.
"""

from collections.abc import Callable, Collection
from functools import cache, cached_property
from itertools import product
from typing import Any, Protocol, get_origin

from pydantic import BaseModel

from rlscale.components.core.arm import Arm, GradedProblems, SuiteProblems
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Record
from rlscale.components.core.settings.fields import as_list, model_in
from rlscale.components.core.settings.grading import Grading
from rlscale.components.core.settings.schema import Study

STORE_FORMAT = 3

Json = dict[str, Any]
Upgrade = Callable[[Json], Json]


# Records


def _ledger_with_resources(old: Json) -> Json:
    """What tools and judges used had a field each."""
    names = ("tool_seconds", "judge_calls", "judge_input_tokens", "judge_output_tokens", "judge_money")
    resources = {name: old.pop(name) for name in names if name in old}
    return {"resources": resources, **old}


def _hardware_with_nulls(old: Json) -> Json:
    """A setting that was to be chosen to fit had a value all the same, and was named in the list `automatic`."""
    automatic = as_list(old.pop("automatic", []))
    for name, stand_in in {"micro_batch_tokens": 2048, "activation_checkpointing": False}.items():
        if name in automatic and old.get(name) == stand_in:
            old[name] = None
    return old


def _vllm_without_host(old: Json) -> Json:
    """The servers listened on an address, where they have a private socket."""
    old.pop("host", None)
    return old


def _forecast_with_input_curves(old: Json) -> Json:
    """An arm's forecast called its compute FLOPs. A log's kept nothing of its inputs but the related runs' names."""
    if "flops" not in old:
        return old | {"from_step": 0, "own": {}, "related": [{"name": name} for name in old["related"]]}
    own = {"compute": old["input_flops"], "scores": old["input_scores"], "errors": old["input_errors"]}
    related = [each | {"compute": each["flops"]} for each in old.get("related", [])]
    return old | {"compute": old["flops"], "own": own, "related": related}


def _alert_with_details(old: Json) -> Json:
    """What Prefect is told of an alert was put together as it was sent."""
    return old | {"details": {"compute": old["compute"]}}


def former_log_key(folder: str) -> str:
    """Return the key of the one record in which a watch kept both its run and its points."""
    return f"{folder}/seen.json"


def _run_of_a_watch(old: Json) -> Json:
    """A watch kept only how its log was read. Its next look at the log fills in the rest."""
    if "id" in old:
        return old
    unknown = {"id": "", "name": "", "source": "", "settings": {}, "score_range": {"low": 0, "high": 1}}
    ends = {"first": [old["compute"][0], old["score"][0]], "last_compute": old["compute"][-1]}
    return old | unknown | ends | {"time": old.get("modified", 0)}


_UPGRADES: dict[int, dict[str, Upgrade]] = {
    3: {
        "Alert": _alert_with_details,
        "Hardware": _hardware_with_nulls,
        "Ledger": _ledger_with_resources,
        "LoggedRun": _run_of_a_watch,
        "StoredForecast": _forecast_with_input_curves,
        "Vllm": _vllm_without_host,
    },
}
"""For each format, how the kinds that it changed are brought up from the format before, by their classes' names."""


def upgrade(record: Json, kind: type[BaseModel], written_in: int) -> Json:
    """Bring a record's JSON, and that of every record inside it, from the format that it was written in to today's."""
    for changed_in, upgrades in _UPGRADES.items():
        if written_in < changed_in:
            record = _upgraded(record, kind, upgrades)
    return record


def _upgraded(value: Any, annotation: Any, upgrades: dict[str, Upgrade]) -> Any:
    kind = model_in(annotation)
    if kind is None or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_upgraded(each, kind, upgrades) for each in value]
    if get_origin(annotation) is dict:
        return {key: _upgraded(each, kind, upgrades) for key, each in value.items()}
    fields = dict(value)
    if kind.__name__ in upgrades:
        fields = upgrades[kind.__name__](fields)
    for name, field in kind.model_fields.items():
        if name in fields:
            fields[name] = _upgraded(fields[name], field.annotation, upgrades)
    return fields


# The place in the data, which is saved beside an optimizer's state


def upgrade_position(stored: Json) -> Json:
    """Bring up to date a position that has no format, in whose waiting batches a group shared one prompt."""
    if "format" in stored:
        return stored
    ahead = []
    for batch in stored["ahead"]:
        groups = [_episodes_of(group) for group in batch["rollouts"]]
        usage = upgrade(batch.get("usage", {}), Ledger, written_in=2)
        ahead.append({"groups": groups, "sampled": batch["sampled"], "metrics": batch["metrics"], "usage": usage})
    return stored | {"ahead": ahead}


def _episodes_of(group: Json) -> list[Json]:
    """A sample had one span of forced tokens in place of a mask. Only an agent's had a mask and a prompt of its own."""
    episodes = []
    for sample, reward in zip(group["samples"], group["rewards"], strict=True):
        tokens, forced = sample.pop("tokens"), range(*sample.pop("forced"))
        mask = [position not in forced for position in range(len(tokens))]
        episodes.append({"prompt": group["prompt"], "completion": tokens, "mask": mask, "reward": reward} | sample)
    return episodes


# Deployments, which a Prefect server stores


def upgrade_deployment(parameters: Json) -> Json:
    """Bring up to date the parameters of a deployment that held its study written out, beside its file's text.

    They have no format, so an upgrade of a study's settings must leave today's as they are.
    """
    kept = {name: value for name, value in parameters.items() if name != "study_file"}
    if isinstance(kept.get("study"), dict):
        kept["study"] = upgrade(kept["study"], Study, written_in=2)
    return kept


def is_unnamed_schedule_of_ours(slug: str | None, parameters: Json) -> bool:
    """`deploy` gave its schedule no slug. Unlike one from Prefect's UI, it has no parameters either."""
    return not slug and not parameters


# Problems


def former_split_keys(
    source: Json,
    verifiers: list[list[str]],
    shown: list[str],
    held_out: int,
    needs: Collection[str],
    is_generated: bool,
) -> list[str]:
    """Return the keys under which earlier releases locked a source's split, newest first.

    `verifiers` has all the identities that each verifier has had, and `shown` the prompt's placeholders.
    """
    inputs: list[list[Any]] = [[2, source, list(each), shown, held_out, *needs] for each in product(*verifiers)]
    # Version 1 had one verifier, and put no columns in a prompt.
    if len(verifiers) == 1 and not needs and (is_generated or set(shown) <= {"question"}):
        inputs += [[1, source, identity, held_out] for identity in verifiers[0]]
    return [f"data/split-{content_id(each)}.json" for each in inputs]


# Arms that began before a fix, or under another default

FIXES = {
    "passed_over": "its reset draws held-out problems too, which training passes over unless train_on_held_out is set",
    "text_unions": "a tool's argument that may be text is read as another of its types where it is one",
    "turn_end": "samples now stop where the chat template ends a turn, and used to run on",
    "thinking_tags": "this model's thinking is no longer graded as its answer",
}
"""Why an arm cannot go on, by the key that a fix added to its identity."""


class Regraded(Record):
    """How many stored samples a mended verifier graded again, and how many of their rewards it changed."""

    samples: int
    changed: int


class Records(Protocol):
    def find(self, key: str, kind: type[Regraded]) -> Regraded | None: ...

    def create(self, key: str, record: Regraded) -> Regraded: ...


class StoredArms:
    """Tells what a store's arms began with, so that they go on with it. Each arm comes with its study."""

    def __init__(
        self, store: Records, as_first_run: Callable[[], list[tuple[Study, Arm]]], as_last_run: list[tuple[Study, Arm]]
    ) -> None:
        self._store = store
        # A large grid's entries take long to read, and most studies need none.
        self._as_first_run = cache(as_first_run)
        self._as_last_run = as_last_run

    def verifier_identity(
        self,
        identities: list[str],
        limits: Grading | None,
        regrade: Callable[[list[tuple[Arm, SuiteProblems]]], Regraded],
    ) -> str:
        """Return the one of a verifier's identities that the arms have, or the newest if a fix changes a reward.

        `limits` are the study's, if the verifier runs programs. `regrade` grades some suites' stored samples again.
        """
        current, *formers = identities
        for former in formers:
            key = f"data/regraded-{content_id([former, current])}.json"
            found = self._store.find(key, Regraded)
            if not found and (arms := self._graded_by(former, limits)):
                suites = [(arm, suite) for arm in arms for suite in arm.suites if former in _identities(suite)]
                found = self._store.create(key, regrade(suites))
            if found:
                return current if found.changed else former
        return current

    def has_no_importance_cap(self, arm: Arm) -> bool:
        """Say whether an arm repeats or branches from one that was stored when no cap was the default."""
        return _without_seed_or_stages(arm) in self._uncapped

    def has_first_stages_limit(self, arm: Arm, suite: str) -> bool:
        """Say whether a suite has scored an arm with its first stage's limit on length, which was the default."""
        return arm.recipe.max_new_tokens < arm.recipe.longest_answer and (_without_seed(arm), suite) in self._short

    def _graded_by(self, identity: str, limits: Grading | None) -> list[Arm]:
        arms = []
        for study, arm in self._as_first_run():
            if limits and (study.grading.seconds, study.grading.memory_mb) != (limits.seconds, limits.memory_mb):
                continue
            if any(identity in _identities(each) for each in (*arm.environments, *arm.suites)):
                arms.append(arm)
        return arms

    @cached_property
    def _uncapped(self) -> set[str]:
        stored = self._as_first_run() + self._as_last_run
        return {_without_seed_or_stages(arm) for _, arm in stored if arm.recipe.importance_cap is None}

    @cached_property
    def _short(self) -> set[tuple[str, str]]:
        return {
            (_without_seed(arm), settings.name)
            for study, arm in self._as_first_run() + self._as_last_run
            for suite, settings in zip(arm.suites, study.suites, strict=True)
            if settings.max_new_tokens is None and suite.max_new_tokens < arm.recipe.longest_answer
        }


def _identities(problems: GradedProblems) -> list[str]:
    return [term.identity for term in problems.terms] or [problems.verifier_id]


def _without_seed(arm: Arm) -> str:
    return content_id(arm.identity() | {"seed": None})


def _without_seed_or_stages(arm: Arm) -> str:
    return _without_seed(arm.model_copy(update={"recipe": arm.recipe.after([])}))
