"""What the probes store, and under which names. Like evaluations, they are named by their content."""

from rlscale.components.hashing import content_id
from rlscale.components.storage.store import Files, Record
from rlscale.components.study.arm import Arm, suite_id
from rlscale.components.training.ledger import Ledger

PROBE_VERSION = 1


class BudgetProbe(Record):
    """The last budget is no limit."""

    correct: list[list[int]]
    """[budget][problem]"""
    mean_tokens: list[float]
    ledger: Ledger
    files: Files


class TextProbe(Record):
    loss: list[float]
    """For each passage, in nats a token."""
    ledger: Ledger


class Regrade(Record):
    """The main suite's samples under its strict verifier. Counts are for each problem."""

    correct: list[int]
    hacked: list[int]
    answered: list[int]
    offenders: list[tuple[str, str, str]]


def _key(kind: str, inputs: object, weights_id: str) -> str:
    return f"evaluations/{kind}-{content_id([PROBE_VERSION, inputs])}/{weights_id}.json"


def budget_key(arm: Arm, weights_id: str) -> str:
    probes = arm.probes
    assert probes.suite
    settings = [probes.budgets, probes.budget_samples, probes.force, probes.answer_tokens]
    return _key("budgets", [suite_id(probes.suite, arm), settings], weights_id)


def text_key(arm: Arm, weights_id: str) -> str:
    assert arm.probes.text
    return _key("text", [arm.probes.text.fingerprint, arm.precision, arm.recipe.fp32_head], weights_id)


def regrade_key(arm: Arm, weights_id: str) -> str:
    assert arm.suites[0].strict
    return _key("strict", [suite_id(arm.suites[0], arm), arm.suites[0].strict[1]], weights_id)
