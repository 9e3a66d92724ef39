"""Commands to the worker and its replies: one JSON object a line, over a private socket."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from rlscale.components.config.schema import Checkpoints, Grading, Hardware, Unit
from rlscale.components.study.arm import Arm, SuiteProblems


class _Command(BaseModel):
    store: str
    arm: Arm
    hardware: Hardware
    grading: Grading = Grading()


class Train(_Command):
    """Train from the arm's head to its next checkpoint, and commit that."""

    kind: Literal["train"] = "train"
    lease: str
    unit: Unit
    budget: float
    checkpoints: Checkpoints


class Evaluate(_Command):
    kind: Literal["evaluate"] = "evaluate"
    checkpoint: str
    suite: SuiteProblems


Command = Train | Evaluate
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="kind")])


class Progress(BaseModel):
    done: float
    """Budget spent when training; problems finished when evaluating."""
    total: float
    step: int | None = None
    reward: float | None = None
    seconds_left: float | None = None
    warning: str | None = None


class Reply(BaseModel):
    """Progress, or else the end of a command."""

    progress: Progress | None = None
    error_kind: str | None = None
    error: str = ""
