"""Pydantic's validation errors as one plain message."""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rlscale.components.errors import suggest

# What other RL libraries call the same settings.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "beta": "kl",
    "num_generations": "samples_per_prompt",
    "group_size": "samples_per_prompt",
    "max_completion_length": "max_new_tokens",
    "dataset": "source",
    "path": "source",
    "tasks": "environments",
}


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    problems = error.errors()
    # A misspelt key also shows up as a missing one; the misspelling is the cause.
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    return " ".join(dict.fromkeys(_sentence(problem, root) for problem in (unknown or problems)[:5]))


def _sentence(problem: ErrorDetails, root: type[BaseModel]) -> str:
    location = problem["loc"]
    where = ".".join(map(str, location))
    if problem["type"] == "extra_forbidden":
        return f"Unknown key '{where}'. {_right_key(location, root)}"
    if problem["type"] == "missing":
        return f"The key '{where}' is missing. Add it."
    if problem["type"] == "value_error":
        reason = problem["msg"].removeprefix("Value error, ")
        return f"{where}: {reason}." if where else f"{reason[0].upper()}{reason[1:]}."
    reason = "should be a mapping of keys to values" if problem["type"] == "model_type" else problem["msg"]
    return f"{where} is {str(problem['input'])[:60]!r}, but {reason.replace('Input should', 'it should')}."


def _right_key(location: Sequence[str | int], root: type[BaseModel]) -> str:
    model = root
    for part in location[:-1]:
        if isinstance(part, str):
            model = _model_in(model.model_fields[part].annotation) or model
    word = str(location[-1])
    word = _OTHER_NAMES.get(word, word)
    if word not in model.model_fields:
        for name, field in model.model_fields.items():
            inner = _model_in(field.annotation)
            if inner and word in inner.model_fields:
                return f"Did you mean '{name}.{word}'?"
    return suggest(word, model.model_fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
