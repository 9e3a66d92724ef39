"""The tokens that go between a model's turns. They are worked out for each reply alone, and then appended."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Self

from rlscale.components.core.agent import PLAIN, Agent, ToolSchema
from rlscale.components.core.chats import GuardedEncoder
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Problem
from rlscale.components.environments.calls import FORMATS, Call, parameters_of, read_calls, write_call
from rlscale.components.environments.prompts import Prompting
from rlscale.components.models.chat_template import ChatSettings, render
from rlscale.components.verifiers.markup import after_thinking, open_thinking

Message = dict[str, Any]
_QUESTION = "A question to find"
_EMPTY_THOUGHT = re.compile(r"(?:<think>|</think>|<\|channel>thought|<channel\|>|\s)+\Z")
_TRIAL_CALL = Call("look_up", {"words": "two words", "count": 3, "places": ["a", "b"]})
_TRIAL_TYPES = {"words": {"type": "string"}, "count": {"type": "integer"}}
_TRIAL_TYPES |= {"places": {"type": "array", "items": {"type": "string"}}}  # type: ignore[dict-item]
_TRIAL_SCHEMA: ToolSchema = {
    "type": "function",
    "function": {
        "name": _TRIAL_CALL.name,
        "description": "Looks words up.",
        "parameters": {
            "type": "object",
            "properties": {name: each | {"description": name} for name, each in _TRIAL_TYPES.items()},
            "required": list(_TRIAL_TYPES),
        },
    },
}


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one turn."""

    thinking: str
    content: str
    calls: list[Call] = field(default_factory=list)

    @classmethod
    def of_message(cls, message: Mapping[str, Any]) -> Self:
        functions = [each.get("function", each) for each in message.get("tool_calls") or []]
        calls = [Call(each["name"], each["arguments"]) for each in functions]
        return cls(message.get("reasoning_content") or "", message.get("content") or "", calls)

    def message(self) -> Message:
        """Return the turn as a chat message, in the form that TRL gives its reward functions."""
        calls = [
            {"type": "function", "id": _call_id(number), "function": {"name": call.name, "arguments": call.arguments}}
            for number, call in enumerate(self.calls)
        ]
        parts = {"reasoning_content": self.thinking, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {name: each for name, each in parts.items() if each}


def tool_messages(calls: Sequence[Call], results: Sequence[str]) -> list[Message]:
    return [
        {"role": "tool", "tool_call_id": _call_id(number), "name": call.name, "content": result}
        for number, (call, result) in enumerate(zip(calls, results, strict=False))
    ]


def _call_id(number: int) -> str:
    # Mistral's templates insist on nine letters or digits.
    return f"call{number:05d}"


class Conversation:
    """Writes one model's prompts and replies, and reads its turns."""

    def __init__(self, tokenizer: Any, prompting: Prompting, call_format: str, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._prompting, self._format = tokenizer, prompting, call_format
        self._encoder, self._parameters = GuardedEncoder(tokenizer), parameters_of(prompting.tools)
        # A call in the harmony format holds the name of its channel, which is no quoted tag.
        self._call_pattern = "" if call_format == "harmony" else FORMATS[call_format].whole
        self._ends = {str(tokenizer.decode([token])): token for token in end_tokens}
        self._end_pattern = re.compile("|".join(map(re.escape, filter(None, self._ends))) or "(?!)")

    @classmethod
    def of_agent(cls, tokenizer: Any, agent: Agent) -> Self:
        arguments = agent.template_arguments
        chat = None if arguments is None else ChatSettings(arguments, agent.template_date)
        tools = (agent.toolbox.schemas, agent.call_format == PLAIN, agent.toolbox.routes)
        prompting = Prompting(chat, agent.prompt, agent.system, None, *tools)
        return cls(tokenizer, prompting, agent.call_format, agent.end_tokens)

    def about(self, problem: Problem) -> Self:
        """Know only the tools of a problem's own environment."""
        if not self._prompting.routes:
            return self
        narrowed = copy(self)
        narrowed._prompting = self._prompting.about(problem)
        narrowed._parameters = parameters_of(narrowed._prompting.tools)
        return narrowed

    def prompt(self, problem: Problem, observation: str) -> list[int]:
        """Encode a prompt whose last message ends with what the environment's reset returned."""
        prompting = self._prompting.about(problem)
        messages = prompting.messages(problem)
        messages[-1]["content"] += self._encoder.guard(observation)
        [text] = prompting.texts(self._tokenizer, [messages])
        return self._encoder.encode(text, add_special_tokens=not self._prompting.chat)

    def read(self, text: str) -> Turn:
        """Read a turn, given without its end token. A call inside the model's thinking is no call."""
        visible = after_thinking(text, self._call_pattern) or ""
        if self._format == "harmony":
            # Its calls are in a channel of their own, which is neither the thinking nor the reply.
            said, calls = read_calls(text, self._format, self._parameters)
            return Turn(said.removesuffix(visible), visible, [] if visible else calls)
        said, calls = read_calls(visible, self._format, self._parameters)
        return Turn(text.removesuffix(visible).strip(), said.strip(), calls)

    def open_thought(self, text: str) -> tuple[str, str] | None:
        """Return the tags of a thought that a turn has begun and not ended."""
        return open_thinking(text, self._call_pattern)

    def reply(self, calls: Sequence[Call], results: Sequence[str]) -> list[int]:
        """Return the tokens from the end of the model's turn to the start of its next."""
        # A tool's name may be the model's invention, so it is as untrusted as a result.
        stand_ins = [Call(call.name if call.name in self._parameters else "unknown") for call in calls]
        guarded = [self._encoder.guard(result) for result in results]
        _, end, after = self._around_the_end(Turn("", "", stand_ins), guarded)
        # Behind the end token, as in the whole chat, since some tokenizers treat the start of a text specially.
        tokens = self._encoder.encode(end + after)
        return tokens[tokens.index(self._ends[end]) + 1 :]

    def count(self, text: str) -> int:
        return len(self._encoder.encode(self._encoder.guard(text)))

    def demonstrated(self, prompt: list[int], messages: Sequence[Message]) -> Episode:
        """Write a worked conversation as the episode that a model would have made of it, for a warm start."""
        episode = Episode(prompt)
        for index, message in enumerate(messages):
            if message.get("role") == "assistant":
                turn = Turn.of_message(message)
                text, end, _ = self._around_the_end(turn, [""] * len(turn.calls))
                if tags := open_thinking(self._opening if self._prompting.chat else ""):
                    # The prompt has begun a thought, which a finished turn may repeat or leave out.
                    ending = "" if tags[1] in text else tags[1]
                    text = ending + re.sub(rf"\A\s*{re.escape(tags[0])}", "", text)
                episode = episode.with_sampled([*self._encoder.encode(text), self._ends[end]], [], "stop")
                results = takewhile(lambda each: each.get("role") == "tool", messages[index + 1 :])
                if not (turn.calls and (texts := [str(each.get("content")) for each in results])):
                    break
                episode = episode.with_reply(self.reply(turn.calls, texts))
        return episode

    def reads_its_template(self) -> bool:
        """Try whether a call, as the template writes it, is read back the same, and whether its result is shown."""
        text, _, after = self._around_the_end(Turn("", "", [_TRIAL_CALL]), ["A result to find"])
        return self.read(text).calls == [_TRIAL_CALL] and "A result to find" in after

    def _around_the_end(self, turn: Turn, results: Sequence[str]) -> tuple[str, str, str]:
        """Return a turn's text, the token that ends it, and all that then comes before the next turn."""
        replies = tool_messages(turn.calls, results)
        if self._format == PLAIN:
            said = "".join([turn.thinking, turn.content, *(f"<call>{write_call(call)}</call>" for call in turn.calls)])
            shown = "\n".join(f"<result>{each.replace('</result>', '< /result>')}</result>" for each in results)
            if not self._prompting.chat:
                return said, self._plain_end, f"\n{shown}\n"
            turn = Turn("", said or ".")
            replies = [{"role": "user", "content": shown}] if results else []
        try:
            rest = self._after_question([turn.message(), *replies])
        except UserError:
            # Llama's template takes one call a turn, though any number of results.
            rest = self._after_question([replace(turn, calls=turn.calls[:1]).message(), *replies])
        if not replies and not self._end_pattern.search(rest.removeprefix(self._opening)):
            # GLM's template ends a turn only as the next one begins.
            rest = self._after_question([turn.message(), {"role": "user", "content": "."}])
        opening = self._opening if rest.startswith(self._opening) else _EMPTY_THOUGHT.sub("", self._opening)
        rest = rest[sum(1 for _ in takewhile(bool, map(str.__eq__, opening, rest))) :]
        if not (end := self._end_pattern.search(rest)):
            raise UserError(
                "The model's chat template ends its turn with none of the model's end tokens, so a tool could not "
                "answer it. Add that token to eos_token_id in the model's generation_config.json."
            )
        return rest[: end.start()], end[0], rest[end.end() :]

    @cached_property
    def _opening(self) -> str:
        return self._after_question([])

    @cached_property
    def _plain_end(self) -> str:
        if not self._ends:
            raise UserError("The model has no end token, so it could never give a tool its turn. Choose another.")
        return str(self._tokenizer.eos_token) if self._tokenizer.eos_token in self._ends else next(iter(self._ends))

    def _after_question(self, messages: list[Message]) -> str:
        [text] = self._prompting.texts(self._tokenizer, [[{"role": "user", "content": _QUESTION}, *messages]])
        return text.partition(_QUESTION)[2]


def choose_call_format(tokenizer: Any, chat: ChatSettings | None, end_tokens: Sequence[int]) -> str:
    """Find the format in which a model's template writes tool calls. It is plain if the template shows no tools."""
    prompting = Prompting(chat, "{question}", None, None, [_TRIAL_SCHEMA], in_plain_text=False)
    asked = [{"role": "user", "content": _QUESTION}]
    if not chat or _TRIAL_CALL.name not in render(tokenizer, [asked], chat, [_TRIAL_SCHEMA])[0]:
        return PLAIN
    for name in FORMATS:
        if name != PLAIN and Conversation(tokenizer, prompting, name, end_tokens).reads_its_template():
            return name
    raise UserError(
        "The model's chat template has a format for tool calls that rlscale cannot read. "
        "Set the environment's tool_format to plain, which describes the tools in the prompt."
    )
