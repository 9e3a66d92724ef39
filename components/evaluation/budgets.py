"""Cutting stored samples at each thinking budget, and forcing an answer. One long sample serves all budgets."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.rollouts import Assignment, Roller
from rlscale.components.environments.thinking import THINKING_TAGS, open_thinking
from rlscale.components.evaluation.probes import BudgetProbe, budget_key
from rlscale.components.evaluation.records import SAMPLES_FILE, Evaluation, read_samples
from rlscale.components.hashing import seed_for
from rlscale.components.sampling.interface import Request
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm
from rlscale.components.training.ledger import Ledger, sampling_cost

_COLUMNS = ["problem_id", "sample", "tokens", "finish_reason", "verdict"]


def probe_budgets(
    store: Store, arm: Arm, long: Evaluation, roller: Roller, devices: int, on_progress: Callable[[int, int], None]
) -> None:
    started, probes = time.perf_counter(), arm.probes
    assert probes.suite
    table, per_problem = ProblemTable(store, probes.suite.problems), probes.budget_samples
    samples = [row for row in read_samples(store, long, _COLUMNS).to_pylist() if row["sample"] < per_problem]
    rows: list[dict[str, Any]] = []
    ledger = Ledger()
    for number, budget in enumerate(probes.budgets, 1):
        kept = [{**sample, "budget": budget} for sample in samples]
        cuts = [
            (row, assignment)
            for index, row in enumerate(kept)
            if (assignment := _forced(arm, table, index // per_problem, row, roller, long.weights_id))
        ]
        groups = roller.roll_out([assignment for _, assignment in cuts], probes.answer_tokens, probes.suite.temperature)
        for (row, assignment), group in zip(cuts, groups, strict=True):
            [sample] = group.samples
            row.update(
                tokens=[*assignment.begun, *sample.tokens],
                finish_reason=sample.finish_reason,
                verdict=group.verdicts[0],
            )
        ledger += sampling_cost(arm.model.shape, [group.lengths for group in groups])
        rows += kept
        on_progress(number, len(probes.budgets))
    if not roller.team.leads:
        return
    rows += [{**sample, "budget": None} for sample in samples]
    shape = (len(probes.budgets) + 1, len(table), per_problem)

    def write(folder: Path) -> None:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / SAMPLES_FILE)

    key = budget_key(arm, long.weights_id)
    probe = BudgetProbe(
        correct=np.reshape([row["verdict"] == "correct" for row in rows], shape).sum(axis=2).tolist(),
        mean_tokens=np.reshape([len(row["tokens"]) for row in rows], shape).mean(axis=(1, 2)).tolist(),
        ledger=ledger + Ledger(device_seconds=devices * (time.perf_counter() - started)),
        files=store.put_files(key.removesuffix(".json"), write),
    )
    store.create(key, probe)


def _forced(
    arm: Arm, table: ProblemTable, row: int, sample: dict[str, Any], roller: Roller, weights_id: str
) -> Assignment | None:
    """None if the sample stopped, or stopped thinking, within the budget."""
    budget, prompt = sample["budget"], table.prompt(row)
    if len(sample["tokens"]) <= budget + 1 and sample["finish_reason"] == "stop":
        return None
    opening = roller.opening(prompt)
    thought = opening + roller.decode(sample["tokens"][:budget])
    if any(closing in opening + roller.decode(sample["tokens"][: budget + 1]) for _, closing in THINKING_TAGS):
        return None
    tags = open_thinking(thought)
    begun = sample["tokens"][:budget] + roller.encode((tags[1] if tags else "") + arm.probes.force)
    seed = seed_for("force", weights_id, sample["problem_id"], sample["sample"], budget)
    assert arm.probes.suite
    return Assignment(table.problem(row), arm.probes.suite, Request(prompt + begun, [seed]), tuple(begun))
