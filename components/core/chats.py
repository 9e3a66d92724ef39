"""Chats: reading their messages as data sets keep them, and encoding them so that text spells no control token."""

import re
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import structured, text_of

Message = dict[str, str]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TRACE_ROLES = ("system", "user", "assistant", "tool")

# Letters and digits, since a template may trim its text or write it as JSON.
_SEAM = "seam7c1f09e4b6a2d835"
_MARKUP = re.compile(r"[<\[\u25c1].+[>\]\u25b7]", re.DOTALL)


def messages_in(cell: Any) -> list[Message]:
    """Read a cell as a chat, in OpenAI's form or ShareGPT's. Returns no messages if it is anything else."""
    items = structured(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    if not isinstance(items, list):
        return []
    if not all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in items):
        return []
    roles = [text_of(each.get("role") or each.get("from")) for each in items]
    return [
        {"role": _ROLES.get(role.lower(), role), "content": _content(each.get("content", each.get("value")))}
        for role, each in zip(roles, items, strict=True)
    ]


def worked_turns(cell: Any) -> list[dict[str, Any]]:
    """Read a trace that is a chat in OpenAI's form, from the model's first turn to its last, with its tool calls."""
    items = structured(cell)
    if not (messages := messages_in(items)):
        return []
    turns = []
    for message, item in zip(messages, items, strict=True):
        if (role := message["role"].lower()) not in _TRACE_ROLES:
            raise UserError(
                f"A trace has a message whose role is {role[:40]!r}. Use one of: {', '.join(_TRACE_ROLES)}."
            )
        # A tool's result is written as a run would show it, whatever its type.
        content = str(item["content"]) if role == "tool" and "content" in item else message["content"]
        thinking = text_of(item.get("reasoning_content"))
        turns.append({"role": role, "content": content, "reasoning_content": thinking, "tool_calls": _calls(item)})
    own = [index for index, each in enumerate(turns) if each["role"] == "assistant"]
    return turns[own[0] : own[-1] + 1] if own else []


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        functions = [each.get("function") or each for each in structured(message.get("tool_calls")) or []]
        named = [(each["name"].strip(), structured(each.get("arguments")) or {}) for each in functions]
        if not all(name for name, _ in named):
            raise KeyError("name")
        # Parquet gives each call every argument that any call in the file has, as null.
        return [
            {"name": name, "arguments": {key: value for key, value in arguments.items() if value is not None}}
            for name, arguments in named
        ]
    except (AttributeError, KeyError, TypeError):
        raise UserError(
            f"A trace has the tool calls {str(message['tool_calls'])[:80]}. "
            "Write them as a list, each with a name and with its arguments as a mapping."
        ) from None


def _content(value: Any) -> str:
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        return text_of(value)
    # Without its picture or sound, a message would be another problem.
    is_text = all(part.get("type", "text") in ("text", "input_text", "output_text") for part in value)
    return "\n".join(text_of(part.get("text")) for part in value) if is_text else ""


class GuardedEncoder:
    """Cuts each control token that untrusted text spells out, so that its two parts are encoded apart.

    A tokenizer's own `split_special_tokens` is not enough: tags such as Qwen's </tool_response> are not special.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        controls = [each.content for each in added if each.special or _MARKUP.fullmatch(each.content)]
        self._controls = re.compile(f"(?=(?:{'|'.join(map(re.escape, controls)) or '(?!)'}))(.)", re.DOTALL)

    def guard(self, text: str) -> str:
        """Mark the cuts in text that is about to go into a template."""
        return self._controls.sub(rf"\1{_SEAM}", text.encode(errors="replace").decode())

    def encode(self, rendered: str, *, add_special_tokens: bool = False) -> list[int]:
        """Encode what a template made of guarded text. Without a cut, these are the usual tokens."""
        return [
            token
            for number, part in enumerate(rendered.split(_SEAM))
            for token in self._tokenizer.encode(part, add_special_tokens=add_special_tokens and not number)
        ]
