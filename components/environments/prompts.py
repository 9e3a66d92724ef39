"""Turning problems into one model's token ids, which is done once and locked in the store."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow

from rlscale.components.core.agent import ToolSchema, route_of
from rlscale.components.core.arm import LockedModel
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import ProblemSet
from rlscale.components.core.settings.template import fill
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.environments.calls import describe_plain_tools
from rlscale.components.models.chat_template import ChatSettings, render
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.store import Store
from rlscale.components.system.devices import usable_cores

PROMPT_VERSION = 1
_BATCH = 2048
_MOST_THREADS = 8


@dataclass(frozen=True)
class Prompting:
    chat: ChatSettings | None
    """None for plain text."""
    prompt: str
    system: str | None
    max_tokens: int | None
    tools: Sequence[ToolSchema] = ()
    in_plain_text: bool = True
    """Whether any tools are described in the last message, as opposed to by the chat template."""
    routes: Mapping[str, Sequence[ToolSchema]] = field(default_factory=dict)
    """If each row chooses its environment, the tools that each of those offers."""

    def about(self, problem: Problem) -> "Prompting":
        """Offer only the tools of a problem's own environment."""
        return replace(self, tools=self.routes[route_of(problem)], routes={}) if self.routes else self

    def texts_of(self, tokenizer: Any, problems: Sequence[Problem]) -> list[str]:
        if self.routes:
            return [text for each in problems for text in self.about(each).texts_of(tokenizer, [each])]
        return self.texts(tokenizer, list(map(self.messages, problems)))

    def identity(self) -> dict[str, Any]:
        plain = {"chat": bool(self.chat), "prompt": self.prompt, "system": self.system, "max_tokens": self.max_tokens}
        # As text, since the order of a schema's keys shows in the prompt.
        tools = {"tools": [json.dumps(self.routes or self.tools), self.in_plain_text]} if self.tools else {}
        return plain | tools | (self.chat.identity() if self.chat else {})

    def messages(self, problem: Problem) -> list[dict[str, str]]:
        history: list[dict[str, str]] = json.loads(problem.history or "[]")
        if self.system is not None:
            history = [{"role": "system", "content": self.system}, *(m for m in history if m["role"] != "system")]
        offer = f"{describe_plain_tools(self.tools)}\n\n" if self.tools and self.in_plain_text else ""
        question = fill(self.prompt, problem.question, problem.prompt_columns)
        return [*history, {"role": "user", "content": offer + question}]

    def texts(self, tokenizer: Any, chats: list[list[dict[str, Any]]]) -> list[str]:
        if self.chat:
            return render(tokenizer, chats, self.chat, () if self.in_plain_text else self.tools)
        return ["\n\n".join(message["content"] for message in chat) + "\n" for chat in chats]


def prompts_for(store: Store, problems: ProblemSet, model: LockedModel, prompting: Prompting) -> ProblemSet:
    inputs = [PROMPT_VERSION, problems.fingerprint, model.fingerprint, prompting.identity()]
    return store.get_or_create(
        f"data/prompts-{content_id(inputs)}.json", ProblemSet, lambda: _tokenise(store, problems, model, prompting)
    )


def _tokenise(store: Store, problems: ProblemSet, model: LockedModel, prompting: Prompting) -> ProblemSet:
    tokenizer = load_tokenizer(store, model)
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    controls = re.compile("|".join(map(re.escape, special)) or "(?!)")
    everything = ProblemTable(store, problems).problems()
    dropped = DropTally()
    kept, chunks = [], []
    batches = [everything[start : start + _BATCH] for start in range(0, len(everything), _BATCH)]
    for batch, encoded in zip(batches, _encode_all(tokenizer, batches, prompting), strict=True):
        rows = []
        for row, (problem, length) in enumerate(zip(batch, encoded.value_lengths().to_pylist(), strict=True)):
            if controls.search(" ".join([problem.question, problem.history, *problem.prompt_columns.values()])):
                dropped.add("text that the model would read as a control token", problem)
            elif prompting.max_tokens and length > prompting.max_tokens:
                dropped.add(f"a prompt of over {prompting.max_tokens} tokens", problem)
            else:
                kept.append(problem)
                rows.append(row)
        chunks.append(encoded.take(pyarrow.array(rows, pyarrow.int32())))
    if not kept:
        raise UserError(
            f"No problem is left for {model.source}: each has {dropped.summary()[0].reason}. "
            "Raise max_prompt_tokens, or use other data."
        )
    return save_problems(store, kept, dropped, pyarrow.chunked_array(chunks))


def _encode_all(tokenizer: Any, batches: list[list[Problem]], prompting: Prompting) -> Iterator[pyarrow.Array]:
    """Yield each batch's token ids. Tokenisers work outside Python's lock, so threads use every core."""

    # A chat template has already written any start token.
    options = {"add_special_tokens": not prompting.chat}

    def encode(texts: list[str]) -> pyarrow.Array:
        if tokenizer.is_fast:
            # Unlike the usual call, this does not work out where each token lies in the text.
            tokens = [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts, **options)]
        else:
            tokens = tokenizer(texts, **options)["input_ids"]
        return pyarrow.array(tokens, pyarrow.list_(pyarrow.int32()))

    # The usual call turns off any padding and truncation that the tokeniser was saved with.
    tokenizer(["a"], **options)
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
        texts = (prompting.texts_of(tokenizer, batch) for batch in batches)
        yield from threads.map(encode, texts)
