"""A reward function of the user's own, in our style, verl's or TRL's."""

import inspect
import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any

from rlscale.components.core.chats import messages_in
from rlscale.components.core.plugins import Plugin, load_plugin, result_of
from rlscale.components.core.problem import Answered, Grade, Problem, Progress, Response
from rlscale.components.core.rows import text_of
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.verifiers.markup import final_gold
from rlscale.components.verifiers.matching import uncut_solution
from rlscale.components.verifiers.verifier import Limits, Verifier, marked_answers

_OURS = {"response", "question", "gold", "solution_str", "ground_truth"}
_TRLS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
_WAYS_TO_ANSWER = ("{}", "\\boxed{{{}}}", "<think>\nSo.\n</think>\n<answer>{}</answer>", "#### {}", "Answer: {}")


def load_custom(reference: str) -> Verifier:
    plugin = load_plugin(reference)
    return (TrlReward if _is_written_for_trl(plugin) else Custom)(plugin)


@cache
def _is_written_for_trl(plugin: Plugin) -> bool:
    """Tell by a function's parameters. One that hides them behind **kwargs is called once, to see what it misses."""
    parameters = inspect.signature(plugin.function).parameters
    is_hidden = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if _reads_environments(plugin) and not parameters.keys() & _OURS:
        return True
    if not is_hidden or parameters.keys() & {*_TRLS, "response", "solution_str"}:
        return bool(parameters.keys() & _TRLS)
    try:
        Custom(plugin).call(dict.fromkeys([*parameters, *_OURS], ""))
    except Exception as error:
        return any(repr(name) in str(error) for name in _TRLS)
    return False


def _reads_environments(plugin: Plugin) -> bool:
    """Say whether a function asks for TRL's `environments`, as a parameter or as a key of its **kwargs."""
    code = getattr(inspect.unwrap(plugin.function), "__code__", None)
    return "environments" in (*inspect.signature(plugin.function).parameters, *(code.co_consts if code else ()))


class OwnReward(Verifier):
    """The reward that an environment's `get_reward` gives."""

    needs = frozenset({"row"})
    reads_environment = True

    def references(self, problem: Problem) -> list[str]:
        return []

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        raise ValueError(f"the verifier {OWN_REWARD} needs an episode's environment, and a response alone has none")

    def grade_episode(self, environment: Any, problem: Problem, response: Response, progress: Progress) -> Grade:
        return _graded(result_of(environment.get_reward()))


class Custom(Verifier):
    """A function of one sample."""

    _offered = _OURS

    def __init__(self, plugin: Plugin) -> None:
        self.version, self._function = plugin.identity, plugin.function
        parameters = inspect.signature(plugin.function).parameters
        self._named = {name: each for name, each in parameters.items() if not str(each).startswith("*")}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        # `gold` gives a number as text, to be compared with a response. verl's `ground_truth` gives the number.
        self.needs = frozenset({"row", "raw gold"} if "ground_truth" in self._named else {"row"})
        self.knows_answers = bool(self._named.keys() - _TRLS - {"response", "question", "solution_str"})

    def fault(self, problem: Problem) -> str | None:
        offered = self._offered | problem.facts.get("row", {}).keys()
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in offered:
                return f"no column '{name}', which the reward function asks for"
        return "no answer" if "gold" in self._named and not problem.answer else None

    def doubt(self, problem: Problem) -> str | None:
        return uncut_solution(problem) if "gold" in self._named else None

    def references(self, problem: Problem) -> list[str]:
        golds = dict.fromkeys(filter(None, [problem.answer, final_gold(problem.answer)]))
        answers = marked_answers(problem.solutions) or golds
        return [*(way.format(answer) for answer in answers for way in _WAYS_TO_ANSWER), *problem.worked_solutions]

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        facts = problem.facts
        truth = facts.get("gold", problem.answer)
        gold = problem.answer if isinstance(truth, int | float) else truth
        ours = {"response": response.text, "question": problem.question, "gold": gold}
        reward = self.call({"solution_str": response.text, "ground_truth": truth} | facts.get("row", {}) | ours)
        return _graded(reward["score"] if isinstance(reward, dict) else reward)

    def call(self, offered: dict[str, Any]) -> Any:
        wanted = {name: value for name, value in offered.items() if self._takes_any or name in self._named}
        return result_of(self._function(**wanted))


class TrlReward(Custom):
    """A function of a whole batch, called as TRL's GRPOTrainer calls it."""

    _offered = _TRLS | {"answer", "ground_truth", "environments"}
    takes_batches = True

    def __init__(self, plugin: Plugin) -> None:
        super().__init__(plugin)
        self.version, self.former_versions = f"{plugin.identity}, called as in TRL", (plugin.identity,)
        self.asks_for_tokens = "completion_ids" in self._named
        self.reads_environment = _reads_environments(plugin)

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        return self.grade_batch([(problem, response)], Progress(), limits)[0]

    def grade_episode(self, environment: Any, problem: Problem, response: Response, progress: Progress) -> Grade:
        return self._rewards([(problem, response)], progress, as_messages=True, environments=[environment])[0]

    def grade_batch(self, batch: Sequence[Answered], progress: Progress, limits: Limits) -> list[Grade]:
        are_agents = all(response.conversation for _, response in batch)
        as_messages = are_agents or all(map(_is_chat, {problem for problem, _ in batch}))
        try:
            return self._rewards(batch, progress, as_messages=as_messages)
        except (TypeError, AttributeError, IndexError) as error:
            # A function that cannot even read the data's shape was written for the other one.
            with suppress(Exception):
                return self._rewards(batch, progress, as_messages=not as_messages)
            raise error

    def _rewards(self, batch: Sequence[Answered], progress: Progress, *, as_messages: bool, **more: Any) -> list[Grade]:
        rows = [_trl_row(problem, response, as_messages=as_messages) for problem, response in batch]
        names = dict.fromkeys(name for row in rows for name in row)
        logged: dict[str, list[float]] = defaultdict(list)
        extra: dict[str, list[Any]] = {}
        others = {
            "trainer_state": TrainerState(progress),
            "log_metric": lambda name, value: logged[re.sub(r"[^\w/-]", "_", name)].append(float(value)),
            "log_extra": lambda column, values: extra.update({str(column): list(values)}),
        }
        rewards = list(self.call({name: [row.get(name) for row in rows] for name in names} | others | more))
        if len(rewards) != len(batch):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(batch)} completions")
        metrics = {f"logged/{name}": mean for name, values in logged.items() if math.isfinite(mean := fmean(values))}
        grades = []
        for index, reward in enumerate(rewards):
            # TRL turns None into NaN, and so takes both to mean that the function does not apply.
            applies = reward is not None and (isinstance(reward, str) or not math.isnan(reward))
            noted = {column: str(values[index]) for column, values in extra.items() if index < len(values)}
            grade = _graded(reward) if applies else Grade(0.0, applies=False)
            grades.append(replace(grade, metrics=metrics, extra=noted))
        return grades


class TrainerState:
    is_world_process_zero = is_local_process_zero = True

    def __init__(self, progress: Progress) -> None:
        self.global_step, self.epoch, self._max_steps = progress.global_step, progress.epoch, progress.max_steps

    @property
    def max_steps(self) -> int:
        if self._max_steps is None:
            raise ValueError("trainer_state.max_steps is known only if tiers.unit is steps")
        return self._max_steps


def _graded(reward: Any) -> Grade:
    if reward is None or isinstance(reward, str) or not math.isfinite(reward):
        raise ValueError(f"the reward is {reward!r}, not a finite number")
    return Grade(float(reward))


def _is_chat(problem: Problem) -> bool:
    """Say whether the row gave its question as a list of messages."""
    cells = problem.facts.get("row", {}).values()
    is_text = any(isinstance(cell, str) and text_of(cell) == problem.question for cell in cells)
    return bool(problem.history) or (not is_text and any(map(messages_in, cells)))


def _trl_row(problem: Problem, response: Response, *, as_messages: bool) -> dict[str, Any]:
    facts = problem.facts
    row, gold = dict(facts.get("row", {})), facts.get("gold", problem.answer)
    written, text = row.pop("prompt", None), response.text if response.plain_text is None else response.plain_text
    row.pop("completion", None)
    prompt: Any = written if isinstance(written, str) and text_of(written) == problem.question else problem.question
    if as_messages:
        built = [*json.loads(problem.history or "[]"), {"role": "user", "content": prompt}]
        prompt = written if isinstance(written, list) and len(written) == len(built) else built
    turns = json.loads(response.conversation or "null") or [{"role": "assistant", "content": text}]
    completion = turns if as_messages else text
    sample = {"prompts": prompt, "completions": completion, "completion_ids": list(response.tokens)}
    return {"answer": gold, "ground_truth": gold} | row | sample
