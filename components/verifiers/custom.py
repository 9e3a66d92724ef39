"""A reward function of the user's own, in our style, TRL's or verl's."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlscale.components.core.plugins import load_plugin
from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.core.rows import Row
from rlscale.components.verifiers.verifier import Limits, Verifier

_OURS = {"response", "question", "gold", "solution_str", "ground_truth"}
_TRLS = {"prompts", "completions", "completion_ids", "trainer_state"}


class Custom(Verifier):
    needs_answer = False

    def __init__(self, reference: str) -> None:
        plugin = load_plugin(reference)
        self.version = plugin.identity
        self._function = plugin.function
        self._parameters = inspect.signature(plugin.function).parameters
        self._is_trl_style = "completions" in self._parameters
        self.reads_tokens = "completion_ids" in self._parameters
        self._wants_messages = False
        with suppress(OSError, TypeError):
            self._wants_messages = bool(re.search(r"[\"']content[\"']", inspect.getsource(plugin.function)))

    def complete(self, read: Iterable[tuple[Problem, Row]]) -> Iterator[Problem]:
        return (replace(problem, details=json.dumps({"row": row}, default=str)) for problem, row in read)

    def fault(self, problem: Problem) -> str | None:
        offered = (_TRLS if self._is_trl_style else _OURS) | problem.facts.get("row", {}).keys()
        for name, parameter in self._parameters.items():
            is_required = parameter.default is parameter.empty and not str(parameter).startswith("*")
            if is_required and name not in offered and not (self._is_trl_style and name in ("answer", "ground_truth")):
                return f"no column '{name}', which the reward function asks for"
        return "no answer" if "gold" in self._parameters and not problem.answer else None

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        if self._is_trl_style:
            reward = self._trl_reward(problem, response)
        else:
            ours = {"response": response.text, "question": problem.question, "gold": problem.answer}
            verls = {"solution_str": response.text, "ground_truth": problem.answer}
            reward = self._call(verls | problem.facts.get("row", {}) | ours)
            reward = reward["score"] if isinstance(reward, dict) else reward
        if isinstance(reward, str) or not math.isfinite(reward):
            raise ValueError(f"the reward is {reward!r}, not a finite number")
        return Grade(float(reward))

    def _trl_reward(self, problem: Problem, response: Response) -> Any:
        columns = {"answer": problem.answer, "ground_truth": problem.answer} | problem.facts.get("row", {})

        def reward(*, as_messages: bool) -> Any:
            chat = [*json.loads(problem.history or "[]"), {"role": "user", "content": problem.question}]
            reply = [{"role": "assistant", "content": response.text}]
            prompt, completion = (chat, reply) if as_messages else (problem.question, response.text)
            cells = columns | {"prompts": prompt, "completions": completion, "completion_ids": list(response.tokens)}
            batch = {name: [cell] for name, cell in cells.items() if name != "prompt"}
            [value] = self._call(batch | {"trainer_state": None})
            # In TRL, None means that the function does not apply to this sample.
            return value if value is not None else 0.0

        # TRL passes text or messages, as the data set has it, and a function expects just one of them.
        try:
            return reward(as_messages=self._wants_messages)
        except (TypeError, AttributeError, IndexError) as error:
            with suppress(Exception):
                return reward(as_messages=not self._wants_messages)
            raise error

    def _call(self, offered: dict[str, Any]) -> Any:
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        result = self._function(
            **{name: value for name, value in offered.items() if takes_any or name in self._parameters}
        )
        return asyncio.run(result) if inspect.iscoroutine(result) else result
