"""Resetting an environment outside a run, to show its prompts and to try its reward."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlscale.components.core.arm import GradedProblems
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.problem import Problem
from rlscale.components.environments.held_out import reset_failure
from rlscale.components.environments.tools.host import Crashed, Session, ToolHosts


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
