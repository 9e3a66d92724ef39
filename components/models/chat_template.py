"""Using a model's chat template, and finding out what it does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from typing import Any

import jinja2

from rlscale.components.core.agent import ToolSchema
from rlscale.components.core.arm import LockedModel
from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Model
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.store import Store

_REPLY = "A reply to find"
_TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
_OURS = {"messages", "add_generation_prompt", "tokenize", "strftime_now"}


@dataclass(frozen=True)
class ChatSettings:
    arguments: dict[str, Any]
    today: date | None
    """None if the template never asks for the date."""

    def identity(self) -> dict[str, Any]:
        parts = {"arguments": self.arguments, "today": str(self.today or "")}
        return {name: value for name, value in parts.items() if value}


class TemplateFacts(Record):
    turn_end: int | None
    words: list[str]
    """The names that the template uses."""
    markers: list[str]
    """The tags in the template, and the tokenizer's added tokens."""


def template_facts(store: Store, model: LockedModel) -> TemplateFacts:
    def find() -> TemplateFacts:
        tokenizer = load_tokenizer(store, model)
        source = tokenizer.get_chat_template()
        added = [each.content for each in tokenizer.added_tokens_decoder.values() if not re.search(r"\d", each.content)]
        return TemplateFacts(
            turn_end=_turn_end(tokenizer),
            words=sorted(set(re.findall(r"[A-Za-z_]\w*", " ".join(re.findall(r"\{[{%].*?[%}]\}", source, re.DOTALL))))),
            markers=sorted({*added, *re.findall(r"<[^<>\s]{1,30}>", source)}),
        )

    if not model.has_chat_template:
        return TemplateFacts(turn_end=None, words=[], markers=[])
    return store.get_or_create(f"models/template-{content_id(model.tokenizer.sha256)}.json", TemplateFacts, find)


def chat_settings(model: Model, locked: LockedModel, facts: TemplateFacts) -> ChatSettings | None:
    """Return how a model's chats are written, or None if its prompts are plain text."""
    if model.template == "chat" and not locked.has_chat_template:
        raise UserError(f"{model.source} has no chat template. Set its template to plain or auto.")
    is_chat = locked.has_chat_template and model.template != "plain"
    for name in model.template_arguments:
        # A template ignores what it does not know, so a misspelt enable_thinking would change nothing, in silence.
        if not is_chat or name not in facts.words or name in _OURS:
            close = get_close_matches(name, set(facts.words) - _OURS, 1) if is_chat else []
            fix = f"Did you mean '{close[0]}'?" if close else "Remove it from template_arguments."
            raise UserError(f"{model.name} uses no chat template that takes '{name}'. {fix}")
    today = model.template_date if "strftime_now" in facts.words else None
    return ChatSettings(model.template_arguments, today) if is_chat else None


def render(
    tokenizer: Any, chats: list[list[dict[str, Any]]], settings: ChatSettings, tools: Sequence[ToolSchema] = ()
) -> list[str]:
    """Write chats up to the start of the model's turn. One that ends with the model's turn is left as it is."""
    arguments = settings.arguments | ({"tools": list(tools)} if tools else {})
    goes_on = any(chat[-1]["role"] != "assistant" for chat in chats)
    template = _clock(settings.today) + tokenizer.get_chat_template(tools=tools or None) if settings.today else None
    try:
        return list(
            tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=goes_on, chat_template=template, **arguments
            )
        )
    except jinja2.TemplateError as error:
        raise UserError(
            f"The model's chat template refused a prompt ({first_line(error)}). "
            "Remove the system message, or set the model's template to plain."
        ) from error


def _clock(today: date) -> str:
    """Write a macro that stands in for the template's strftime_now. transformers passes a template no functions."""
    codes = [f"%{flag}{letter}" for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ" for flag in ("", "-")]
    replacements = "".join(f" | replace({code!r}, {today.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"


def _turn_end(tokenizer: Any) -> int | None:
    """Find the token that follows an assistant's last reply. Some templates write it only as the next turn begins."""
    added = tokenizer.added_tokens_decoder
    for chat in (_TURNS, [*_TURNS, _TURNS[0]]):
        try:
            _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_REPLY)
        except (jinja2.TemplateError, TypeError):
            return None
        tokens = tokenizer.encode(after.partition(_TURNS[0]["content"])[0], add_special_tokens=False) if found else []
        markers = [
            token
            for token in tokens
            if token in added and added[token].content.strip() and token != tokenizer.unk_token_id
        ]
        if closing := [token for token in markers if added[token].special] or markers:
            return int(closing[0])
    return None
