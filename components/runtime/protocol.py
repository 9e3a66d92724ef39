"""Commands to the worker and its replies: one JSON object a line, over a private socket."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.errors import ArmStopped, OutOfMemory, RlscaleError, UserError
from rlscale.components.core.ledger import Budget
from rlscale.components.core.settings.grading import Grading
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.core.settings.schema import Checkpoints
from rlscale.components.storage.history import Checkpoint, LeaseLost
from rlscale.components.storage.store import DamagedStore
from rlscale.components.system.preemption import Preempted
from rlscale.components.training.schedule import Limit

GIVE_WAY = "give way"
"""This line, sent during a command, has the effect of SIGTERM."""

KNOWN_ERRORS: dict[str, type[RlscaleError]] = {
    kind.__name__: kind
    for kind in (ArmStopped, DamagedStore, LeaseLost, OutOfMemory, Preempted, UserError, RlscaleError)
}


class _Command(BaseModel):
    store: str
    arm: Arm
    """As `in_stage` gives it, for the checkpoint that the command starts from."""
    hardware: Hardware
    grading: Grading = Grading()
    arms_per_gpu: int = 1
    """So many arms of this one's size may share its GPU."""

    @property
    def devices(self) -> tuple[Hardware, int]:
        """Commands that agree in this can be served by the same ranks."""
        return self.hardware, self.arms_per_gpu


class Train(_Command):
    """Train from the arm's head to its next checkpoint, and report that while it is being stored."""

    kind: Literal["train"] = "train"
    lease: str
    budget: Budget
    """The end of the tier."""
    limit: Limit
    """Where the scheduler wants the arm back, if that comes sooner."""
    checkpoints: Checkpoints
    branch_points: list[Budget] = []


class Evaluate(_Command):
    kind: Literal["evaluate"] = "evaluate"
    checkpoint: str
    suite: SuiteProblems


class Probe(_Command):
    kind: Literal["probe"] = "probe"
    checkpoint: str
    what: Literal["budgets", "text"]


class TrainOnTraces(_Command):
    kind: Literal["warm_start"] = "warm_start"
    checkpoints: Checkpoints = Checkpoints()


class Inspect(_Command):
    """Report the ranks' devices, and try a collective."""

    kind: Literal["inspect"] = "inspect"


class FinishStoring(_Command):
    """Wait until the latest checkpoint is committed."""

    kind: Literal["finish_storing"] = "finish_storing"


Command = Train | Evaluate | Probe | TrainOnTraces | Inspect | FinishStoring
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="kind")])


class Progress(BaseModel):
    done: float
    """When training, this is the budget spent; when evaluating, the problems finished."""
    total: float
    step: int | None = None
    reward: float | None = None
    seconds_left: float | None = None
    warning: str | None = None
    is_waiting: bool = False
    """Whether the command is waiting for devices, in which case its time so far has cost nothing."""
    facts: dict[str, Any] = {}
    uploading: Checkpoint | None = None
    is_stored: bool = False
    """Whether everything that the ranks have trained is now in the store."""


class Reply(BaseModel):
    """A reply reports progress or, if it has none, that the command has ended."""

    progress: Progress | None = None
    error_kind: str | None = None
    error: list[str] = []
    """The exception's arguments."""

    @classmethod
    def of_error(cls, error: Exception) -> "Reply":
        known = next((name for name, kind in KNOWN_ERRORS.items() if isinstance(error, kind)), None)
        return cls(error_kind=known or type(error).__name__, error=list(map(str, error.args if known else [error])))
