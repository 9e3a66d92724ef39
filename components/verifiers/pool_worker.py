"""A grading process, which answers each request with a list of grades."""

import resource
from dataclasses import asdict
from typing import Any

from rlscale.components.core.problem import Grade, Problem, Progress, Response
from rlscale.components.system.child import channel_to_parent
from rlscale.components.verifiers.registry import find_verifier
from rlscale.components.verifiers.verifier import Limits, Verifier

# An expression that explodes should fail alone, and not take the trainer's memory.
_MOST_MATH_BYTES = 4 * 2**30


def _answer(request: dict[str, Any], verifiers: dict[str, Verifier]) -> list[Grade]:
    name, limits = request["verifier"], Limits(**request["limits"])
    if name not in verifiers:
        verifier = find_verifier(name)
        if verifier.version != request["version"]:
            raise RuntimeError(f"{name} was edited during the run")
        verifier.get_ready(limits)
        verifiers[name] = verifier
    if "batch" not in request:
        return [Grade(0.0)]
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if name == "math" and before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MATH_BYTES, before[1]))
    try:
        problems = [Problem(*fields) for fields in request["problems"]]
        batch = [(problems[index], Response(**response)) for index, response in request["batch"]]
        return verifiers[name].grade_batch(batch, Progress(**request["progress"]), limits)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def main() -> None:
    verifiers: dict[str, Verifier] = {}
    channel = channel_to_parent()
    for request in channel:
        try:
            grades = _answer(request, verifiers)
        except Exception as error:
            grades = [Grade.of_error(error)]
        channel.send([asdict(grade) for grade in grades])


if __name__ == "__main__":
    main()
