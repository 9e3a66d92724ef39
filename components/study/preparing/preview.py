"""What each model will be shown and where its samples will stop, and resetting an environment to find that out."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from pydantic import BaseModel

from rlscale.components.core.arm import GradedProblems
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.problem import Problem
from rlscale.components.core.settings.template import placeholders
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.conversation import Conversation
from rlscale.components.environments.held_out import reset_failure
from rlscale.components.environments.pools import Pool
from rlscale.components.environments.tools.host import Crashed, Session, ToolHosts
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store

_PROMPTS = 3


class Preview(BaseModel):
    model: str
    prompts: dict[str, list[str]]
    """Each environment's first prompts, decoded from the very tokens that the model reads."""
    end_tokens: dict[int, str]
    call_formats: dict[str, str] = {}
    """The format in which its tool calls are read, for each environment that has tools."""


def previews(store: Store, manifest: Manifest) -> list[Preview]:
    found = []
    for name, arm in {arm.model_name: arm for arm in manifest.arms}.items():
        tokenizer = load_tokenizer(store, arm.model)
        with closing(ToolHosts(manifest.study.grading)) as hosts:
            prompts = {
                each.name: [
                    tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
                    for tokens in _first_prompts(store, each, tokenizer, hosts)
                ]
                for each in arm.environments
            }
        found.append(
            Preview(
                model=name,
                prompts=prompts,
                end_tokens={each: tokenizer.decode([each]) for each in arm.model.end_tokens},
                call_formats={each.name: each.agent.call_format for each in arm.environments if each.agent},
            )
        )
    return found


def _first_prompts(store: Store, source: GradedProblems, tokenizer: Any, hosts: ToolHosts) -> Iterator[list[int]]:
    table = ProblemTable(store, source.problems)
    for row, problem in enumerate(table.first(_PROMPTS)):
        if source.agent and source.has_state and (observation := observation_of(hosts, source, problem)):
            yield Conversation.of_agent(tokenizer, source.agent).prompt(problem, observation)
        else:
            yield table.prompt(row)


def unused_rewards(pools: list[Pool]) -> list[str]:
    return [
        f"The environment of '{pool.name}' has a reward of its own, which TRL would add and this study does not use. "
        f"To use it, list `{OWN_REWARD}` in its verifier."
        for pool in pools
        if pool.role == "training" and pool.toolbox and pool.toolbox.has_reward
        if OWN_REWARD not in pool.environment.verifiers
    ]


def unfilled_placeholders(pools: list[Pool]) -> list[str]:
    return [
        f"The prompt of '{pool.name}' shows {{{name}}} as it is written: that is the gold, or no column. "
        f"To show a column's text, even the gold's, write {{row.{name}}}."
        for pool in pools
        if pool.reading
        for name in placeholders(pool.environment.prompt)
        if name not in ("question", *pool.reading.in_prompt)
    ]


def short_suites(manifest: Manifest) -> list[str]:
    """Warn of a stored arm whose suite is still below the limit on length that a stage trains with."""
    warnings = (
        f"A stage raises max_new_tokens to {arm.recipe.longest_answer:,}, but suite '{suite.name}' keeps the "
        f"{suite.max_new_tokens:,} that it was stored with, so longer answers are cut off. Set suites.max_new_tokens "
        f"to {arm.recipe.longest_answer} to score every checkpoint again. Nothing is trained again."
        for arm in manifest.arms
        for suite, settings in zip(arm.suites, manifest.study.suites, strict=True)
        if arm.recipe.longest_answer > suite.max_new_tokens and settings.max_new_tokens is None
    )
    return list(dict.fromkeys(warnings))


@contextmanager
def opened(hosts: ToolHosts, source: GradedProblems, problem: Problem) -> Iterator[tuple[Session, str]]:
    """Yield a session that has been reset to a problem, and what that added to the prompt."""
    assert source.agent
    with hosts.of(source.agent.toolbox).session() as session:
        try:
            observation = session.reset(problem, seed_for("environment", problem.id))
        except Crashed as crash:
            raise reset_failure(source.name, problem, crash) from None
        yield session, observation


def observation_of(hosts: ToolHosts, source: GradedProblems, problem: Problem) -> str:
    with opened(hosts, source, problem) as (_, observation):
        return observation
