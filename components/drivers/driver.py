"""What every driver does: it takes one arm further, says what that should cost, and describes the arm."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Record
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.health import StoredSignal
from rlscale.components.training.schedule import Limit

NO_LIMIT = Limit("steps", math.inf)


class TrainerLog(Record):
    """What another trainer logged, against its steps."""

    signals: dict[str, StoredSignal] = {}
    reward: StoredSignal | None = None
    tokens: StoredSignal | None = None
    settings: dict[str, str] = {}


@dataclass(frozen=True)
class Description:
    """What only an arm's driver can say of it."""

    settings: dict[str, Any]
    """What the arm was trained with, under dotted names."""
    source: str | None = None
    """The folder or the log that another trainer writes."""
    log: TrainerLog | None = None
    """None if each step has its own record in the arm's checkpoints."""
    has_ended: bool = False
    """Whether a trainer that the study does not control has said that it is done."""
    caveats: list[str] = field(default_factory=list)
    """Sentences on what is less sure about the arm's figures."""


@dataclass(frozen=True)
class JobStatus:
    """What the scheduler must know of an arm that trains in jobs, which go on between advances and between runs."""

    program: str
    """Arms that share this run the same code."""
    started: int
    promised: Ledger | None
    """The most that a job under way may yet spend. None if there is no such job."""
    hours_to_start: float
    """The device-hours that a job has taken up to its first checkpoint."""
    least_device_hours: float
    """A new job with less than this would end before its first checkpoint."""


class Driver(ABC):
    """A driver advances one arm. Whatever is above it asks what the arm can do, and never which kind it is."""

    trains: ClassVar[bool] = False
    """Whether advancing means training, which the study starts, stops and pays for. Otherwise it only reads."""
    knows_recipe: ClassVar[bool] = False
    """Whether the arm's recipe and environments are what it really trains with."""

    @abstractmethod
    def advance(self, limit: Limit) -> None:
        """Take the arm further, and store how far it came. A driver that trains must stop once it reaches the limit."""

    @abstractmethod
    def curve(self) -> Curve:
        """Return the arm's main score against its compute, as far as it is stored."""

    @abstractmethod
    def describe(self) -> Description:
        """Say what is known of the arm besides its curve."""
