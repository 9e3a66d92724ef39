"""Turning problems into one model's token ids, which is done once and locked in the store."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import jinja2
import pyarrow

from rlscale.components.core.arm import LockedModel
from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.hashing import content_id
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import ProblemSet
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.store import Store

PROMPT_VERSION = 1
_BATCH = 2048


@dataclass(frozen=True)
class Prompting:
    chat: bool
    prompt: str
    system: str | None
    max_tokens: int | None

    def messages(self, problem: Problem) -> list[dict[str, str]]:
        history: list[dict[str, str]] = json.loads(problem.history or "[]")
        if self.system is not None:
            history = [{"role": "system", "content": self.system}, *(m for m in history if m["role"] != "system")]
        # Not str.format: prompts are full of braces.
        return [*history, {"role": "user", "content": self.prompt.replace("{question}", problem.question)}]


def prompts_for(store: Store, problems: ProblemSet, model: LockedModel, prompting: Prompting) -> ProblemSet:
    inputs = [PROMPT_VERSION, problems.fingerprint, model.fingerprint, asdict(prompting)]
    return store.get_or_create(
        f"data/prompts-{content_id(inputs)}.json", ProblemSet, lambda: _tokenise(store, problems, model, prompting)
    )


def _tokenise(store: Store, problems: ProblemSet, model: LockedModel, prompting: Prompting) -> ProblemSet:
    tokenizer = load_tokenizer(store, model)
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    everything = ProblemTable(store, problems).problems()
    dropped = DropTally()
    kept, chunks = [], []
    for start in range(0, len(everything), _BATCH):
        batch = everything[start : start + _BATCH]
        prompts = []
        for problem, tokens in zip(batch, _encode(tokenizer, batch, prompting), strict=True):
            if any(control in problem.question or control in problem.history for control in controls):
                dropped.add("text that the model would read as a control token", problem)
            elif prompting.max_tokens and len(tokens) > prompting.max_tokens:
                dropped.add(f"a prompt of over {prompting.max_tokens} tokens", problem)
            else:
                kept.append(problem)
                prompts.append(tokens)
        chunks.append(pyarrow.array(prompts, pyarrow.list_(pyarrow.int32())))
    if not kept:
        raise UserError(
            f"No problem is left for {model.source}: each has {dropped.summary()[0].reason}. "
            "Raise max_prompt_tokens, or use other data."
        )
    return save_problems(store, kept, dropped, pyarrow.chunked_array(chunks))


def _encode(tokenizer: Any, problems: list[Problem], prompting: Prompting) -> list[list[int]]:
    chats = [prompting.messages(problem) for problem in problems]
    if not prompting.chat:
        texts = ["\n\n".join(message["content"] for message in chat) + "\n" for chat in chats]
        return list(tokenizer(texts)["input_ids"])
    try:
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise UserError(
            f"The model's chat template refused a prompt ({first_line(error)}). "
            "Remove the system message, or set the model's template to plain."
        ) from error
    # The template has already written any start token.
    return list(tokenizer(texts, add_special_tokens=False)["input_ids"])
