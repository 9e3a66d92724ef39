"""The placeholders in the command of a lab's own trainer. Each is filled inside its word, and no shell reads it."""

import re
from collections.abc import Mapping, Sequence

from rlscale.components.core.errors import suggest

BATCH = ("prompts_per_step", "samples_per_prompt", "max_new_tokens")
"""The settings of a recipe that go with a command, since they price its steps."""
GIVEN = ("folder", "model", "seed", "devices", "nodes", "train_file", "last_step", "until_step", *BATCH)
_PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|(?<!\$)\{([A-Za-z_]\w*)\}")


def names_in(words: Sequence[str]) -> set[str]:
    return {match[2] for word in words for match in _PLACEHOLDER.finditer(word) if match[2]}


def filled(words: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Put values in place of placeholders. A value is never searched for more, and {{name}} stands for {name}."""

    def text_of(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        value = values[match[2]]
        return str(value).lower() if isinstance(value, bool) else str(value)

    return [_PLACEHOLDER.sub(text_of, word) for word in words]


def check_placeholders(command: Sequence[str], merge: Sequence[str], options: Mapping[str, object]) -> None:
    """Refuse a placeholder that has no value, and an option that would change nothing."""
    if any("\0" in str(each) for each in (*command, *merge, *options.values())):
        raise ValueError("a command cannot hold a NUL character; remove it")
    if taken := sorted(options.keys() & {*GIVEN, "checkpoint"}):
        raise ValueError(f"rlscale fills {{{taken[0]}}} itself, so it cannot be in options; remove it there")
    known = [*options, *GIVEN]
    if unknown := sorted((names_in(command) | (names_in(merge) - {"checkpoint"})).difference(known)):
        name = unknown[0]
        raise ValueError(
            f"{{{name}}} has no value. {suggest(name, known)} Add it to options, or write {{{{{name}}}}} for the text"
        )
    if unused := sorted(options.keys() - names_in([*command, *merge])):
        raise ValueError(f"the option '{unused[0]}' would change nothing; put {{{unused[0]}}} in the command")
    if "folder" not in names_in(command):
        raise ValueError("the command must be told where to save; put {folder} in it")
    if merge and "checkpoint" not in names_in(merge):
        raise ValueError("merge must be told what to merge; put {checkpoint} in it")
