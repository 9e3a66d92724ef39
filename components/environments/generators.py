"""Seeded problem generators."""

import json
import math
import random
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from rlscale.components.core.errors import UserError, first_line, suggest
from rlscale.components.core.hashing import content_id, seed_for
from rlscale.components.core.problem import Problem
from rlscale.components.core.settings.fields import Count, NonNegative, OneOrMore, Settings, Whole, explain
from rlscale.components.verifiers.puzzles import PUZZLE_PREFIX, puzzle_dataset

GENERATOR_PREFIX = "generator:"
DEFAULT_DRAWS = 10_000
# Letters that are nowhere else in the prompt, which a tiny model learns to copy far sooner.
BOXES = "ABCDEGHJKLMN"


class Generator(Settings):
    seed: Whole = 0

    @abstractmethod
    def draw(self, rng: random.Random) -> Problem: ...

    def problems(self, count: int) -> Iterator[Problem]:
        rng = random.Random(seed_for("generator", self.seed))
        return (self.draw(rng) for _ in range(count))


class Arithmetic(Generator):
    """Asks questions such as "What is 35 + 10?"."""

    low: Whole = 0
    high: Whole = 99
    operators: OneOrMore[Literal["+", "-", "*"]] = ["+"]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low must not be above high")
        return self

    def draw(self, rng: random.Random) -> Problem:
        left, right = rng.randint(self.low, self.high), rng.randint(self.low, self.high)
        operator = rng.choice(self.operators)
        answer = {"+": left + right, "-": left - right, "*": left * right}[operator]
        return Problem(f"What is {left} {operator} {right}?", str(answer))


class LargestDigit(Generator):
    """Asks "max 3 8 1 4", which is easy enough for a model with random weights to learn."""

    digits: Annotated[Count, Field(le=1000)] = 4

    def draw(self, rng: random.Random) -> Problem:
        digits = [str(rng.randrange(10)) for _ in range(self.digits)]
        return Problem(f"max {' '.join(digits)}", max(digits))


class DigitSum(Generator):
    """Asks for the sum of some digits, modulo 10. A trace adds one digit a step, as in 3519, 819, 99."""

    fewest: Annotated[Count, Field(ge=2)] = 2
    most: Annotated[Count, Field(le=100)] = 7
    stop: Annotated[NonNegative, Field(le=1)] = 0.3
    """The chance, before each step, that a trace skips to the answer."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.fewest > self.most:
            raise ValueError("fewest must not be above most")
        return self

    def draw(self, rng: random.Random) -> Problem:
        digits = [rng.randrange(10) for _ in range(rng.randint(self.fewest, self.most))]
        question, answer, steps = "".join(map(str, digits)), str(sum(digits) % 10), []
        while len(digits) > 2 and rng.random() >= self.stop:
            digits = [(digits[0] + digits[1]) % 10, *digits[2:]]
            steps.append("".join(map(str, digits)))
        return Problem(question, answer, trace=f"{' '.join(steps)}</think>{answer}")


class TreasureHunts(Generator):
    """Lays trails of boxes for the game `treasure_hunt`."""

    most_boxes: Annotated[Count, Field(le=len(BOXES))] = 4
    give_up: Annotated[NonNegative, Field(le=1)] = 0.3

    def draw(self, rng: random.Random) -> Problem:
        """Draw a trail of boxes. Its worked trace is by a player who, before each box, may give up."""
        trail, digit = rng.sample(BOXES, rng.randint(1, self.most_boxes)), str(rng.randrange(10))
        boxes = dict(zip(trail, [*trail[1:], digit], strict=True))
        turns: list[dict[str, Any]] = []
        answer = digit
        for box in trail:
            if rng.random() < self.give_up:
                answer = "?"
                break
            call = {"name": "open", "arguments": {"box": box}}
            turns += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": boxes[box]}]
        facts = {"row": {"boxes": boxes}, "conversation": [*turns, {"role": "assistant", "content": answer}]}
        return Problem(
            f"Follow the boxes to a digit. Start at {trail[0]}",
            digit,
            details=json.dumps(facts),
            trace=answer,
            context=json.dumps({"state": content_id(boxes)}),
        )


class Episodes(Generator):
    """Gives problems with no question, for an environment whose reset draws its own."""

    def draw(self, rng: random.Random) -> Problem:
        return Problem("", "", context=json.dumps({"state": str(rng.getrandbits(64))}))


_GENERATORS: dict[str, type[Generator]] = {
    "arithmetic": Arithmetic,
    "digit_sum": DigitSum,
    "largest_digit": LargestDigit,
    "treasure_hunt": TreasureHunts,
    "episodes": Episodes,
}


def find_generator(source: str, options: dict[str, Any]) -> Generator:
    name = source.removeprefix(GENERATOR_PREFIX)
    if name not in _GENERATORS:
        raise UserError(f"There is no generator '{name}'. {suggest(name, _GENERATORS)}")
    try:
        return _GENERATORS[name].model_validate(options)
    except ValidationError as error:
        raise UserError(f"In the options of {source}: {explain(error, _GENERATORS[name])}") from error


def draw_puzzles(source: str, options: dict[str, Any], count: int) -> Iterator[Problem]:
    task = source.removeprefix(PUZZLE_PREFIX)
    settings = {name: value for name, value in options.items() if name != "seed"}
    # reasoning-gym seeds item i with seed + i, so neighbouring seeds would share nearly all items.
    seed = seed_for("puzzle", str(options.get("seed", 0))) % 2**31
    dataset = puzzle_dataset(task, json.dumps({**settings, "seed": seed, "size": count}))
    for index in range(count):
        try:
            entry = dataset[index]
        except Exception as error:
            raise UserError(f"{source} cannot make a problem ({first_line(error)}). Change its options.") from error
        details = json.dumps({"task": task, "options": settings, "entry": repr(_literal(entry))})
        yield Problem(entry["question"].strip(), str(entry["answer"] or ""), details=details)


def _literal(value: Any) -> Any:
    """Reduce a value to Python literals. JSON would turn the tuples that some checks compare into lists."""
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        items = sorted(value, key=repr) if isinstance(value, set) else value
        return (tuple if isinstance(value, tuple) else list)(map(_literal, items))
    if hasattr(value, "tolist"):
        return _literal(value.tolist())
    is_plain = value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)
