"""Playing episodes of many turns. Each has a thread, so none waits for another's tools."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from rlscale.components.core.agent import Agent
from rlscale.components.core.episode import Ending, Episode
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.problem import Grade, Progress, Response
from rlscale.components.environments.calls import Call
from rlscale.components.environments.conversation import Conversation, Message, Turn, tool_messages
from rlscale.components.environments.held_out import reset_for_training
from rlscale.components.environments.tools.host import Crashed, Session, ToolHosts, TooSlow
from rlscale.components.rollouts.episodes import Assignment, Conditions, Course, Interruption, Played, Wording
from rlscale.components.sampling.sampler import Sampler, Turns
from rlscale.components.system.preemption import give_way
from rlscale.components.verifiers.pool import GradingPool


@dataclass
class AgentEpisode:
    """One episode as it is played: the model's turn, its calls' results, and so on until something ends it."""

    number: int
    seed: int
    assignment: Assignment
    agent: Agent
    conversation: Conversation
    wording: Wording
    turns: Turns
    max_new_tokens: int
    interruption: Interruption | None

    episode: Episode = field(init=False)
    course: Course = field(default_factory=Course)
    _messages: list[Message] = field(default_factory=list)
    _observation: str = ""
    _answer: str = ""

    def play(self, session: Session) -> Response:
        self.episode = Episode(self.assignment.request.prompt)
        try:
            self._reset(session)
            ending = None
            while ending is None:
                ending = self._take_turn(session)
        except TooSlow:
            ending, self.course.failure = "tool_time", Grade(0.0, failure="timeout")
        except Crashed as crash:
            # Before its first turn the model has done nothing that could be scored.
            ending = "crash"
            self.course.failure = Grade(0.0, failure="error" if self.course.turns else "left out", cause=str(crash))
        finally:
            self.turns.forget(self.number)
        self.course.ending, self.course.tool_seconds = ending, session.seconds
        self.episode = replace(self.episode, finish_reason="length" if ending == "tokens" else "stop")
        return Response(
            self._answer,
            cut_off=ending == "tokens",
            tokens=tuple(self.episode.completion),
            conversation=json.dumps(self._messages),
            observation=self._observation,
        )

    def _reset(self, session: Session) -> None:
        problem, toolbox = self.assignment.problem, self.agent.toolbox
        held_out = toolbox.held_out.get(toolbox.route_of(problem))
        if observation := reset_for_training(session, problem, self.assignment.environment_seed, held_out):
            prompt = self.conversation.prompt(problem, observation)
            if len(prompt) - len(self.episode.prompt) > self.agent.most_added_to_prompt:
                raise Crashed("its reset returned more than max_tool_tokens")
            self._observation, self.episode = observation, Episode(prompt)
        if self.agent.context:
            self.max_new_tokens = min(self.max_new_tokens, self.agent.context - len(self.episode.prompt))
        if self.max_new_tokens < 1:
            raise Crashed("what its reset returned fills the model's context")

    def _take_turn(self, session: Session) -> Ending | None:
        """Let the model write and its tools answer. Return why the episode is over, if it is."""
        text = self._sample_turn()
        self.course.turns += 1
        turn = self.conversation.read(text)
        is_cut_off = self.episode.finish_reason == "length"
        if is_cut_off and turn.calls:
            self._messages.append(Turn("", text).message())
            return "tokens"
        self._messages.append(turn.message())
        if not turn.calls:
            self._answer = text
            if is_cut_off:
                return "tokens"
            return "answer" if turn.content else "empty"
        # The last turn's calls are run too, since one of them may hand in the answer.
        results, ending = self._run(turn.calls, session)
        if ending or self.course.turns >= self.agent.max_turns:
            return ending or "turns"
        reply = self.conversation.reply(turn.calls, results)
        if len(self.episode.completion) + len(reply) >= self.max_new_tokens:
            return "tokens"
        self.episode = self.episode.with_reply(reply)
        return None

    def _sample_turn(self) -> str:
        start = len(self.episode.completion)
        opening = self.wording.opening(self.episode.prompt + self.episode.completion)
        pause = self.interruption
        if pause and not start < pause.after < self.max_new_tokens:
            pause = None
        self._sample_up_to(pause.after if pause else self.max_new_tokens)
        if pause and self.episode.finish_reason == "length":
            if tags := self.conversation.open_thought(opening + self.wording.decode(self.episode.completion[start:])):
                forced = self.wording.encode(pause.text + tags[1])
                if pause.after + len(forced) < self.max_new_tokens:
                    self.episode = self.episode.with_forced(forced)
            self._sample_up_to(self.max_new_tokens)
        return opening + self.wording.decode(self.episode.text_tokens[start:])

    def _sample_up_to(self, length: int) -> None:
        episode, so_far = self.episode, len(self.episode.completion)
        seed = seed_for("go on", self.seed, so_far) if so_far else self.seed
        request = replace(self.assignment.request, prompt=episode.prompt + episode.completion, seeds=[seed])
        sample = self.turns.sample(self.number, request, length - so_far)
        episode = episode if so_far else replace(episode, weights_version=sample.weights_version)
        self.episode = episode.with_sampled(sample.tokens, sample.logprobs, sample.finish_reason)

    def _run(self, calls: Sequence[Call], session: Session) -> tuple[list[str], Ending | None]:
        """Run a turn's calls in their order, up to any that ends the episode."""
        results: list[str] = []
        try:
            for call in calls:
                self.course.calls += 1
                result = session.call(call)
                self.course.failed_calls += result.failed
                if self.conversation.count(result.text) > self.agent.toolbox.settings.max_tool_tokens:
                    return results, "done" if result.done else "tool_output"
                results.append(result.text)
                if result.done:
                    return results, "done"
            return results, None
        finally:
            self._messages += tool_messages(calls, results)


class AgentPlayer:
    """Plays assignments that have tools. It keeps their workers from one call to the next."""

    def __init__(self, hosts: ToolHosts, at_once: int, ranks: int = 1) -> None:
        self._hosts, self._at_once, self._ranks = hosts, at_once, ranks
        self._conversations: dict[str, Conversation] = {}

    def play(
        self,
        assignments: Sequence[Assignment],
        sampler: Sampler,
        wording: Wording,
        pool: GradingPool,
        conditions: Conditions,
    ) -> list[list[Played]]:
        """Return each assignment's episodes, with their grading begun."""
        agents = {each.source.name: each.source.agent for each in assignments if each.source.agent}
        hosts = {name: self._hosts.of(agent.toolbox) for name, agent in agents.items()}
        conversations = {name: self._conversation(wording.tokenizer, agent) for name, agent in agents.items()}
        gates = {name: self._gate(agent) for name, agent in agents.items()}
        jobs = [(each, seed) for each in assignments for seed in each.request.seeds]
        stopped = threading.Event()

        def play_one(number: int, turns: Turns) -> Played:
            assignment, seed = jobs[number]
            name = assignment.source.name
            limits = (conditions.max_new_tokens, conditions.interruption)
            conversation = conversations[name].about(assignment.problem)
            game = AgentEpisode(number, seed, assignment, agents[name], conversation, wording, turns, *limits)
            with gates[name], hosts[name].session() as session:
                if stopped.is_set():
                    session.kill()
                return _graded(game, session, pool, replace(conditions.progress, max_steps=assignment.source.max_steps))

        at_once = min(self._at_once, len(jobs))
        temperature = conditions.temperature
        with ThreadPoolExecutor(at_once, "rlscale-episode") as threads, sampler.turns(at_once, temperature) as turns:
            futures = [threads.submit(play_one, number, turns) for number in range(len(jobs))]
            try:
                _work_until_done(turns, futures)
            finally:
                stopped.set()
                threads.shutdown(wait=False, cancel_futures=True)
                for host in hosts.values():
                    host.interrupt()
        played = (future.result() for future in futures)
        return [[next(played) for _ in each.request.seeds] for each in assignments]

    def _conversation(self, tokenizer: Any, agent: Agent) -> Conversation:
        if (key := agent.model_dump_json()) not in self._conversations:
            self._conversations[key] = Conversation.of_agent(tokenizer, agent)
        return self._conversations[key]

    def _gate(self, agent: Agent) -> Any:
        """Return what holds an environment's episodes to this rank's share of its server's sessions."""
        server = agent.toolbox.settings.openenv
        return threading.Semaphore(max(1, server.sessions // self._ranks)) if server else nullcontext()


def _work_until_done(turns: Turns, futures: list[Future[Played]]) -> None:
    """Drive the sampler in this thread, and raise any episode's error as soon as it comes."""
    ended: list[Future[Played]] = []
    for future in futures:
        future.add_done_callback(ended.append)
    for _ in futures:
        while not ended:
            give_way()
            turns.work()
        ended.pop().result()


def _graded(game: AgentEpisode, session: Session, pool: GradingPool, progress: Progress) -> Played:
    """Play an episode, and ask the verifiers that read its environment while the session still holds that."""
    response, problem = game.play(session), game.assignment.problem
    played = Played(game.episode, response, course=game.course)
    if game.course.failure:
        return played
    for name in game.assignment.source.verifiers:
        if (verifier := pool.verifier(name)).reads_environment and game.assignment.source.has_state:
            played.grades[name] = session.grade(name, problem, response, progress)
        elif not verifier.takes_batches:
            played.pending[name] = pool.submit(name, problem=problem, response=response)
    return played
