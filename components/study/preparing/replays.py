"""Playing stored episodes again, to see whether an OpenEnv server's rules have changed under the same version."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile

from rlscale.components.core.arm import SuiteProblems
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.problem import Problem, Progress, Response
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.calls import Call
from rlscale.components.environments.conversation import Turn
from rlscale.components.environments.tools.host import Crashed, ToolHost, ToolHosts, TooSlow
from rlscale.components.evaluation.measurements import Evaluation, measurements, read_samples
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store

_EPISODES = 32
# A server that leaves something to chance is told from a changed one by differing from itself.
_ROUNDS = 8
_FEWEST_CHANGED = 2


@dataclass(frozen=True)
class _Outcome:
    texts: tuple[str, ...]
    reward: float | None


@dataclass(frozen=True)
class _Episode:
    problem: Problem
    calls: list[Call]
    outcome: _Outcome


def require_same_servers(store: Store, manifest: Manifest) -> None:
    """Refuse to go on with a server that answers the calls of its latest evaluation differently."""
    latest: dict[str, tuple[SuiteProblems, Evaluation]] = {}
    for arm in manifest.arms:
        for suite in arm.suites:
            is_served = suite.agent and suite.agent.toolbox.settings.openenv
            if is_served and suite.name not in latest:
                for _, evaluation in measurements(store, arm, suite, ArmHistory(store, arm.id).checkpoints())[-1:]:
                    latest[suite.name] = suite, evaluation
    with closing(ToolHosts(manifest.study.grading)) as hosts:
        for suite, evaluation in latest.values():
            assert suite.agent
            toolbox, episodes = suite.agent.toolbox, _stored_episodes(store, suite, evaluation)
            assert toolbox.settings.openenv
            if changed := _count_changed(hosts.of(toolbox), episodes, toolbox.settings.openenv.sessions):
                raise UserError(
                    f"The OpenEnv server at {toolbox.settings.openenv.url} has changed, and is still version "
                    f"{toolbox.server[1]}: {changed} of {len(episodes)} stored episodes of '{suite.name}' get other "
                    "replies or rewards when they are played again. Nothing was trained. Put the former server back, "
                    "or raise the version in its metadata, which starts a new arm."
                )


def _stored_episodes(store: Store, suite: SuiteProblems, evaluation: Evaluation) -> list[_Episode]:
    table, episodes = ProblemTable(store, suite.problems), []
    rows = read_samples(store, evaluation, ["observation", "conversation", "reward", "verdict", "ending"]).to_pylist()
    for index, row in enumerate(rows):
        if row["verdict"] not in ("correct", "wrong") or row["ending"] == "tool_output":
            continue
        messages, calls, texts = json.loads(row["conversation"]), [], [row["observation"]]
        for at, message in enumerate(messages):
            results = takewhile(lambda each: each["role"] == "tool", messages[at + 1 :])
            for call, result in zip(Turn.of_message(message).calls, results, strict=False):
                # One that could not be read never reached the server.
                if call.name != "unknown":
                    calls.append(call)
                    texts.append(result["content"])
        reward = row["reward"] if suite.verifier == OWN_REWARD and not suite.terms else None
        episodes.append(_Episode(table.problem(index // suite.samples), calls, _Outcome(tuple(texts), reward)))
    episodes = [each for each in episodes if each.calls] or episodes
    return episodes[:: max(1, len(episodes) // _EPISODES)][:_EPISODES]


def _count_changed(host: ToolHost, episodes: list[_Episode], sessions: int) -> int:
    with ThreadPoolExecutor(sessions) as threads:

        def replay_all() -> list[_Outcome | None]:
            return list(threads.map(lambda episode: _replay(host, episode), episodes))

        first = replay_all()
        changed = sum(outcome not in (None, each.outcome) for outcome, each in zip(first, episodes, strict=True))
        return changed if changed >= _FEWEST_CHANGED and all(replay_all() == first for _ in range(_ROUNDS)) else 0


def _replay(host: ToolHost, episode: _Episode) -> _Outcome | None:
    """Return what the server now gives for an episode's calls, or None if it fails."""
    try:
        with host.session() as session:
            texts = [session.reset(episode.problem, seed_for("environment", episode.problem.id))]
            texts += [session.call(call).text for call in episode.calls]
            if episode.outcome.reward is None:
                return _Outcome(tuple(texts), None)
            grade = session.grade(OWN_REWARD, episode.problem, Response(""), Progress())
            return None if grade.failure else _Outcome(tuple(texts), grade.reward)
    except (Crashed, TooSlow):
        return None
