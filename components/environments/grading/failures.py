"""Stopping a run whose rewards come from a failing verifier."""

from collections import deque
from collections.abc import Sequence

from rlscale.components.environments.problem import Grade
from rlscale.components.errors import RlscaleError

_WINDOW = 256
_FEWEST_TO_JUDGE = 32


class FailureWatch:
    """Each verifier is watched alone, so that a broken one cannot hide in a mixture."""

    def __init__(self, most_share: float) -> None:
        self._most_share = most_share
        self._recent: dict[str, deque[Grade]] = {}

    def check(self, verifier: str, grades: Sequence[Grade]) -> None:
        recent = self._recent[verifier] = deque([*self._recent.get(verifier, ()), *grades], max(_WINDOW, len(grades)))
        failed = [grade for grade in recent if grade.failure]
        all_crashed = bool(recent) and all(grade.failure == "error" for grade in recent) and self._most_share < 1
        if all_crashed or len(failed) > self._most_share * max(len(recent), _FEWEST_TO_JUDGE):
            errors = [grade.cause for grade in failed if grade.failure == "error"]
            fix = f"The last error: {errors[-1]}. Correct the verifier" if errors else "Raise grading.seconds"
            self._recent.clear()
            raise RlscaleError(
                f"The verifier {verifier} failed on {len(failed)} of the last {len(recent)} samples "
                f"({len(failed) - len(errors)} timeouts, {len(errors)} errors), so the run stopped before using them. "
                f"{fix}, or raise grading.max_failure_share, and run again."
            )
