"""What the flows that take a study share: a study of any size as a parameter, and a word when they are suspended."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import Pause
from prefect.runtime import flow_run
from pydantic import BeforeValidator, WithJsonSchema

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from rlscale.components.storage.migration import upgrade_deployment
from rlscale.components.storage.study_file import read_study
from rlscale.tasks.run_log import keep_log_plain

P = ParamSpec("P")
R = TypeVar("R")

MOST_PARAMETER_BYTES = 500_000
"""Prefect takes 512 KiB, and a run may add overrides."""
SUSPENDED_EVENT = "rlscale.flow-run.suspended"

StudyOrText = Annotated[
    Study,
    BeforeValidator(lambda given: read_study(given) if isinstance(given, str) else given),
    # Prefect's form would otherwise have an input for every setting. The flow checks them all.
    WithJsonSchema({"anyOf": [{"type": "string", "title": "YAML"}, {"type": "object", "title": "JSON"}]}),
]
"""A study, or the text of its file, in which a grid of thousands of recipes takes a few lines."""


class _StudyFlow(Flow[P, R]):
    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().validate_parameters(upgrade_deployment(parameters))

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Say what Prefect is to show of a call. The function gets the study itself, however large it is."""
        study = parameters.get("study")
        if isinstance(study, Study) and len(study.model_dump_json()) > MOST_PARAMETER_BYTES:
            parameters = parameters | {"study": {"name": study.name, "settings": "too large to show"}}
        return super().serialize_parameters(parameters)


def study_flow(name: str, run_name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    def name_run() -> str:
        """Leave a deployment's run the name that it has, which someone may have typed."""
        context = FlowRunContext.get()
        assert context and context.flow_run and context.parameters
        return context.flow_run.name if context.flow_run.deployment_id else run_name.format(**context.parameters)

    keep_log_plain()
    return lambda function: _StudyFlow(_telling_of_suspension()(function), name=name, flow_run_name=name_run)


def overrides_in(typed: str | None) -> list[str]:
    """Read the form's overrides, one a line, whether they are written as for --set or as in a study file."""
    lines = (line.strip().removeprefix("--set ").strip() for line in (typed or "").splitlines())
    return [re.sub(r"^([\w.-]+): +", r"\1=", line) for line in lines if line]


def overridden_study(overrides: Sequence[str]) -> Study:
    """Apply overrides to the text that the running flow was given as its study.

    In a loaded study the grid and each algorithm's parts are spelt out already, so an override of `algorithm` would
    change nothing but the name.
    """
    context = FlowRunContext.get()
    assert context and context.flow_run
    written = context.flow_run.parameters["study"]
    if not isinstance(written, str):
        raise UserError(
            "Overrides change the text of a study file, and this run's study is not given as text. "
            "Deploy the file with `rlscale deploy`, or change the parameter `study` itself."
        )
    return read_study(written, overrides)


@contextmanager
def _telling_of_suspension() -> Iterator[None]:
    """Say that the heartbeats end on purpose. They go on past Prefect's own event, until the task at hand is done."""
    try:
        yield
    except Pause:
        emit_event(SUSPENDED_EVENT, {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"})
        raise
