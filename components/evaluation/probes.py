"""The probes that need the model: its score at each thinking budget, and its log-loss on held-out text."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Episode
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Ledger
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.evaluation.evaluate import cost_of
from rlscale.components.evaluation.measurements import (
    SAMPLES_FILE,
    BudgetProbe,
    Evaluation,
    TextProbe,
    budget_key,
    causes_of_gaps,
    read_samples,
    require_graded,
    text_key,
)
from rlscale.components.models.network import Network
from rlscale.components.rollouts.collector import RolloutCollector
from rlscale.components.rollouts.episodes import Assignment
from rlscale.components.sampling.sampler import Request
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.markup import THINKING_TAGS, open_thinking, without_quotes

_COLUMNS = ["problem_id", "sample", "tokens", "finish_reason", "verdict"]
LONGEST_PASSAGE = 1024


def probe_budgets(
    store: Store,
    arm: Arm,
    long: Evaluation,
    collector: RolloutCollector,
    devices: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Cut stored samples at each thinking budget, make the model answer from there, and store the scores."""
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
            if (assignment := _forced(arm, table, index // per_problem, row, collector, long.weights_id))
        ]
        groups = collector.roll_out(
            [assignment for _, assignment in cuts], probes.answer_tokens, probes.suite.temperature
        )
        causes = causes_of_gaps(group.grades[0] for group in groups)
        require_graded(probes.suite.name, causes, len(samples), collector.watch.most_share)
        for (row, assignment), group in zip(cuts, groups, strict=True):
            [episode] = group.episodes
            row.update(
                tokens=[*assignment.begun, *episode.completion],
                finish_reason=episode.finish_reason,
                verdict=group.verdicts[0],
            )
        ledger += cost_of(arm, groups)
        rows += kept
        on_progress(number, len(probes.budgets))
    if not collector.ranks.is_leader:
        return
    rows += [{**sample, "budget": None} for sample in samples]
    shape = (len(probes.budgets) + 1, len(table), per_problem)

    def write(folder: Path) -> None:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / SAMPLES_FILE)

    key = budget_key(arm, long.weights_id)
    verdicts = np.reshape([row["verdict"] for row in rows], shape)
    probe = BudgetProbe(
        correct=(verdicts == "correct").sum(axis=2).tolist(),
        left_out=(verdicts == "left out").sum(axis=2).tolist() if "left out" in verdicts else [],
        mean_tokens=np.reshape([len(row["tokens"]) for row in rows], shape).mean(axis=(1, 2)).tolist(),
        ledger=ledger + Ledger(device_seconds=devices * (time.perf_counter() - started)),
        files=store.put_files(key.removesuffix(".json"), write),
    )
    store.create(key, probe)


def _forced(
    arm: Arm, table: ProblemTable, row: int, sample: dict[str, Any], collector: RolloutCollector, weights_id: str
) -> Assignment | None:
    """Make the request that forces an answer at the budget, or return None if the thinking ended within it."""
    budget, prompt = sample["budget"], table.prompt(row)
    if len(sample["tokens"]) <= budget + 1 and sample["finish_reason"] == "stop":
        return None
    opening = collector.wording.opening(prompt)
    thought = opening + collector.wording.decode(sample["tokens"][:budget])
    one_token_on = without_quotes(opening + collector.wording.decode(sample["tokens"][: budget + 1]))
    if any(closing in one_token_on for _, closing in THINKING_TAGS):
        return None
    tags = open_thinking(thought)
    begun = sample["tokens"][:budget] + collector.wording.encode((tags[1] if tags else "") + arm.probes.force)
    seed = seed_for("force", weights_id, sample["problem_id"], sample["sample"], budget)
    assert arm.probes.suite
    request = Request(prompt + begun, [seed], arm.probes.suite.top_p, arm.probes.suite.top_k)
    return Assignment(table.problem(row), arm.probes.suite, request, tuple(begun))


def probe_text(store: Store, arm: Arm, weights_id: str, network: Network, tokenizer: Any) -> None:
    """Store the log-loss of each passage. A trace is scored after its prompt, and plain text after its first token."""
    assert arm.probes.text
    started, table = time.perf_counter(), ProblemTable(store, arm.probes.text)
    episodes = []
    for row in table.rows_with_traces():
        prompt = table.prompt(row) if table.problem(row).question else []
        tokens = prompt + tokenizer.encode(table.problem(row).trace, add_special_tokens=not prompt)
        tokens = tokens[: min(len(prompt) + LONGEST_PASSAGE, arm.model.context or 10**9)]
        if len(tokens) > (given := max(1, len(prompt))):
            episodes.append(Episode(tokens[:given], tokens[given:]))
    losses = [-scores.mean().item() for scores in network.score_all(episodes, 1.0)]
    ledger = Ledger(
        flops_by_pass={"text": sum(arm.model.shape.forward(len(each.inputs)) for each in episodes)},
        device_seconds=network.ranks.size * (time.perf_counter() - started),
    )
    if network.ranks.is_leader:
        store.create(text_key(arm, weights_id), TextProbe(loss=losses, ledger=ledger))
