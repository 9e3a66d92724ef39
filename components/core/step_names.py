"""Telling the step from the path of a checkpoint, such as checkpoint-20/model.safetensors."""

import re
from dataclasses import dataclass

_STEP = re.compile(r"(?i)(?<![a-z])(?:checkpoint|ckpt|(?:global_?)?steps?|iter|iteration)[-_=]?(\d{1,15})(?!\d)")


@dataclass(frozen=True)
class NamedStep:
    step: int
    place: str
    """The path as far as the folder or file that is named by the step."""
    before: str
    """The path as far as the step's own word."""


def step_in_path(path: str) -> NamedStep | None:
    """Take the innermost step, since a run's own folder may be named after its length, as in grpo-steps500."""
    parts = path.split("/")
    named = [(depth, match) for depth, part in enumerate(parts) if (match := _STEP.search(part))]
    if not named:
        return None
    # DeepSpeed's folder inside a checkpoint of transformers can be a step behind it.
    step = int(named[0 if path.endswith("_states.pt") else -1][1][1])
    depth, match = next(each for each in named if int(each[1][1]) == step)
    return NamedStep(step, "/".join(parts[: depth + 1]), "/".join([*parts[:depth], parts[depth][: match.start()]]))
