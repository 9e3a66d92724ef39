"""Signs that training is going wrong, in whichever of entropy, KL and lengths a run has recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from rlscale.components.core.records import PackedFloats, Record
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats

FEWEST_STEPS = 8
# In nats a token. Runs that keep to their reference stay well below this.
_LARGE_KL = 1.0


@dataclass(frozen=True)
class Signal:
    """One column of a log, against its compute."""

    column: str
    compute: Floats
    values: Floats

    def up_to(self, compute: float) -> "Signal":
        kept = self.compute <= compute
        return Signal(self.column, self.compute[kept], self.values[kept])


class StoredSignal(Record):
    column: str
    compute: PackedFloats
    values: PackedFloats

    @classmethod
    def of(cls, signal: Signal) -> "StoredSignal":
        return cls(column=signal.column, compute=signal.compute.tolist(), values=signal.values.tolist())

    def signal(self) -> Signal:
        return Signal(self.column, np.array(self.compute), np.array(self.values))


class Change(BaseModel):
    """A measure's mean over the first sixteenth of a run and over its last quarter."""

    early: Estimate
    late: Estimate


def mean_over_steps(values: Floats) -> Estimate:
    mean = float(values.mean())
    margin = 0.0
    if len(values) > 1:
        margin = float(stdtrit(len(values) - 1, TAILS[1]) * values.std(ddof=1) / np.sqrt(len(values)))
    return Estimate(score=mean, low=max(min(0.0, mean), mean - margin), high=mean + margin)


def change_of(values: Floats) -> Change:
    early, late = values[: max(2, len(values) // 16)], values[-max(2, len(values) // 4) :]
    return Change(early=mean_over_steps(early), late=mean_over_steps(late))


def changes_in(signals: Mapping[str, Signal]) -> dict[str, Change]:
    return {name: change_of(each.values) for name, each in signals.items() if len(each.values) >= FEWEST_STEPS}


def health_warnings(changes: Mapping[str, Change], *, judge_length: bool = True) -> list[str]:
    """Return a sentence for each sign of trouble. A measure that is absent gives none."""
    warnings = []
    if (silent := changes.get("silent_groups")) and silent.late.low > 0.8:
        advice = "Use problems that the model solves only sometimes, or set equal_groups to refill."
        warnings.append(f"{silent.late.score:.0%} of groups have equal rewards and teach nothing. {advice}")
    if (entropy := changes.get("entropy")) and 0 <= entropy.late.high < 0.1 * entropy.early.low:
        fall = f"to {entropy.late.score:.3f} from {entropy.early.score:.3f}"
        warnings.append(
            f"Entropy has fallen {fall}, so the model tries little that is new. "
            "If the score has stalled too early, try a lower learning rate."
        )
    length, truncated = changes.get("length"), changes.get("truncated")
    # Where one token is the whole answer, there is no room for the token that would end it.
    is_one_token = length is not None and length.late.score == 1
    if truncated and truncated.late.low > 0.1 and not is_one_token:
        warnings.append(
            f"{truncated.late.score:.0%} of samples are cut off, and the ScaleRL paper saw runs become unstable from "
            "10%. Raise the limit on new tokens, unless the answer comes before the cut."
        )
    if (kl := changes.get("kl")) and kl.late.low > max(_LARGE_KL, 10 * kl.early.high):
        rise = f"to {kl.late.score:.3g} from {kl.early.score:.3g}"
        warnings.append(f"KL has risen {rise}, so the policy is far from its reference. Read some samples.")
    if judge_length and length and length.late.high < 0.25 * length.early.low:
        fall = f"to {length.late.score:.3g} tokens from {length.early.score:.3g}"
        warnings.append(f"Answers have shrunk {fall}. Check that the model has not found a shortcut to the reward.")
    return warnings
