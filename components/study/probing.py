"""Preparing a study's probes, finding those still to do, and pricing them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pyarrow

from rlscale.components.config.schema import Probes, Tiers
from rlscale.components.data.sets import DropTally, ProblemSet, ProblemTable, save_problems
from rlscale.components.environments.problem import Problem
from rlscale.components.errors import UserError
from rlscale.components.evaluation.probes import BudgetProbe, Regrade, TextProbe, budget_key, regrade_key, text_key
from rlscale.components.evaluation.records import Evaluation
from rlscale.components.hashing import content_id
from rlscale.components.storage.arms import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm, ArmProbes, SuiteProblems
from rlscale.components.study.curves import find_evaluation, measurements, stage_checkpoints
from rlscale.components.text_files import read_text
from rlscale.components.training.ledger import Ledger, sampling_cost

Kind = Literal["samples", "budgets", "text"]
_MOST_TEXT_BYTES = 20_000_000
_PASSAGE_CHARACTERS = 2000
_CHARACTERS_A_TOKEN = 4


def prepare_probes(store: Store, settings: Probes, main: SuiteProblems) -> ArmProbes:
    suite = None
    budgets = sorted(set(settings.budgets or []))
    if budgets and budgets[-1] >= main.max_new_tokens:
        raise UserError(
            f"A thinking budget of {budgets[-1]} is not below the main suite's max_new_tokens, {main.max_new_tokens}. "
            "Lower it; the sample with no limit is always included."
        )
    if settings.samples or budgets:
        samples = max(settings.samples or 0, settings.budget_samples * bool(budgets))
        update = {
            "name": "probe",
            "samples": samples,
            "problems": _first(store, main.problems, settings.problems),
            "strict": None,
        }
        # Greedy samples would all be the same.
        suite = main.model_copy(update=update | {"temperature": main.temperature or 1.0})
    options = settings.model_dump(include={"budget_samples", "force", "answer_tokens"})
    return ArmProbes(suite=suite, budgets=budgets, text=_text(store, settings.text, main), **options)


def _first(store: Store, problems: ProblemSet, count: int | None) -> ProblemSet:
    if count is None or count >= problems.count:
        return problems

    def make() -> ProblemSet:
        table = ProblemTable(store, problems)
        prompts = pyarrow.chunked_array([[table.prompt(row) for row in range(count)]], pyarrow.list_(pyarrow.int32()))
        return save_problems(store, table.problems()[:count], DropTally(), prompts)

    return store.get_or_create(f"data/first-{content_id([problems.fingerprint, count])}.json", ProblemSet, make)


def _text(store: Store, source: str | None, main: SuiteProblems) -> ProblemSet | None:
    if source is None:
        return None
    if source == "traces":
        if not ProblemTable(store, main.problems).rows_with_traces():
            raise UserError("probes.text is traces, but the main suite has no worked traces. Name a text file instead.")
        return main.problems
    # Spaces that nobody can see would count as surprising tokens.
    lines = read_text(Path(source), _MOST_TEXT_BYTES).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    paragraphs = (each.strip() for each in re.split(r"\n{2,}", "\n".join(line.rstrip() for line in lines)))
    passages = [
        each[start : start + _PASSAGE_CHARACTERS]
        for each in paragraphs
        for start in range(0, len(each), _PASSAGE_CHARACTERS)
    ]
    if not any(len(passage.split()) > 2 for passage in passages):
        raise UserError(f"{source} has no passage of more than two words. Give probes.text some running text.")
    problems = [Problem("", "", trace=passage) for passage in passages]
    return store.get_or_create(
        f"data/text-{content_id(passages)}.json", ProblemSet, lambda: save_problems(store, problems, DropTally())
    )


def _found(store: Store, arm: Arm, checkpoint: Checkpoint) -> dict[Kind, Ledger | None]:
    """The cost of each probe that the arm asks for; None if it is still to do. Samples come before budgets."""
    probes = arm.probes
    found: dict[Kind, Evaluation | BudgetProbe | TextProbe | None] = {}
    if probes.suite:
        found["samples"] = find_evaluation(store, arm, probes.suite, checkpoint)
    if probes.budgets:
        found["budgets"] = store.find(budget_key(arm, checkpoint.weights_id), BudgetProbe)
    if probes.text:
        found["text"] = store.find(text_key(arm, checkpoint.weights_id), TextProbe)
    return {kind: record.ledger if record else None for kind, record in found.items()}


def missing_probes(store: Store, arm: Arm, line: Sequence[Checkpoint], tiers: Tiers) -> list[tuple[Checkpoint, Kind]]:
    return [
        (each, kind)
        for each in stage_checkpoints(line, tiers)
        for kind, cost in _found(store, arm, each).items()
        if cost is None
    ]


def spent_on_probes(store: Store, arm: Arm, line: Sequence[Checkpoint], tiers: Tiers) -> Ledger:
    costs = (cost for each in stage_checkpoints(line, tiers) for cost in _found(store, arm, each).values())
    return sum(filter(None, costs), Ledger())


def missing_regrades(store: Store, arm: Arm, line: Sequence[Checkpoint]) -> list[Checkpoint]:
    points = measurements(store, arm, arm.suites[0], line) if arm.suites[0].strict else []
    return [each for each, _ in points if not store.find(regrade_key(arm, each.weights_id), Regrade)]


def probe_flops(store: Store, arm: Arm) -> dict[Kind, float]:
    """For one checkpoint, with every sample at full length."""
    probes, shape = arm.probes, arm.model.shape
    flops: dict[Kind, float] = {}
    if suite := probes.suite:
        prompt, count = math.ceil(suite.problems.mean_prompt), suite.problems.count
        flops["samples"] = count * sampling_cost(shape, [(prompt, [suite.max_new_tokens] * suite.samples)]).flops
        forced = sampling_cost(shape, [(prompt + budget, [probes.answer_tokens]) for budget in probes.budgets])
        flops["budgets"] = count * probes.budget_samples * forced.flops
    if probes.text:
        lengths = (len(each.question + each.trace) for each in ProblemTable(store, probes.text).problems())
        flops["text"] = sum(shape.forward(math.ceil(length / _CHARACTERS_A_TOKEN)) for length in lengths)
    return flops
