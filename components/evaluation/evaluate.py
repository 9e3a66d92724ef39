"""Measuring one set of weights: on a suite, at each thinking budget, and by its log-loss on held-out text."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rlscale.components.core.arm import Arm, SuiteProblems, suite_id
from rlscale.components.core.episode import Episode, lengths_of
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Ledger, sampling_cost
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.evaluation.measurements import (
    AGENT_COLUMNS,
    SAMPLE_COLUMNS,
    SAMPLES_FILE,
    BudgetProbe,
    Evaluation,
    TextProbe,
    budget_key,
    causes_of_gaps,
    evaluation_key,
    put_samples,
    read_samples,
    require_graded,
    text_key,
)
from rlscale.components.models.network import Network
from rlscale.components.rollouts.collector import RolloutCollector
from rlscale.components.rollouts.episodes import Assignment, Course, Group
from rlscale.components.sampling.sampler import Request
from rlscale.components.storage.store import Store
from rlscale.components.system.sharing import paid_seconds
from rlscale.components.verifiers.markup import THINKING_TAGS, open_thinking, without_quotes

_PROBED_COLUMNS = ["problem_id", "sample", "tokens", "finish_reason", "verdict"]
LONGEST_PASSAGE = 1024


def evaluate(
    store: Store,
    arm: Arm,
    suite: SuiteProblems,
    weights_id: str,
    collector: RolloutCollector,
    batch_size: int,
    devices: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Sample and grade a suite, and store the result. Every rank of the collector samples, and its leader writes."""
    started = paid_seconds()
    key = evaluation_key(arm, suite, weights_id)
    table = ProblemTable(store, suite.problems)
    correct: list[int] = []
    answered: list[int] = []
    tokens: list[int] = []
    left_out: list[int] = []
    causes: list[str] = []
    costs: list[Ledger] = []
    outcomes: Counter[str] = Counter()
    courses: list[Course] = []
    columns = pyarrow.unify_schemas([SAMPLE_COLUMNS, AGENT_COLUMNS]) if suite.agent else SAMPLE_COLUMNS

    batches = _batches(table, suite, weights_id, max(1, batch_size // suite.samples))
    sampled = (collector.roll_out(assignments, suite.max_new_tokens, suite.temperature) for assignments in batches)
    if not collector.ranks.is_leader:
        deque(sampled, maxlen=0)
        return

    def write(folder: Path) -> None:
        with pyarrow.parquet.ParquetWriter(folder / SAMPLES_FILE, columns) as writer:
            for groups in sampled:
                rows = [row for group in groups for row in _rows(group)]
                writer.write_table(pyarrow.Table.from_pylist(rows, columns))
                correct.extend(group.verdicts.count("correct") for group in groups)
                answered.extend(sum(grade.answer is not None for grade in group.grades) for group in groups)
                tokens.extend(sum(len(episode.completion) for episode in group.episodes) for group in groups)
                left_out.extend(group.verdicts.count("left out") for group in groups)
                causes.extend(causes_of_gaps(grade for group in groups for grade in group.grades))
                courses.extend(course for group in groups for course in group.courses)
                costs.append(cost_of(arm, groups))
                outcomes.update(row[column] for row in rows for column in ("finish_reason", "verdict"))
                on_progress(len(correct), len(table))
        require_graded(suite.name, causes, suite.samples * len(table), collector.watch.most_share)

    files = store.put_files(key.removesuffix(".json"), write)
    evaluation = Evaluation(
        weights_id=weights_id,
        suite_id=suite_id(suite, arm),
        time=time.time(),
        samples_per_problem=suite.samples,
        correct=correct,
        answered=answered,
        tokens=tokens,
        truncated=outcomes["length"],
        timeouts=outcomes["timeout"],
        errors=outcomes["error"],
        ledger=sum(costs, Ledger(device_seconds=devices * (paid_seconds() - started))),
        files=files,
        left_out=left_out if any(left_out) else [],
        turns=sum(course.turns for course in courses),
        endings=Counter(course.ending for course in courses),
    )
    store.create(key, evaluation)


def cost_of(arm: Arm, groups: Sequence[Group]) -> Ledger:
    """Return what it took to sample and grade some groups."""
    sampling = sampling_cost(arm.model.shape, lengths_of(group.episodes for group in groups))
    return sampling.with_usage(sum((group.usage for group in groups), Ledger()))


def _batches(table: ProblemTable, suite: SuiteProblems, weights_id: str, size: int) -> Iterator[list[Assignment]]:
    for start in range(0, len(table), size):
        batch = []
        for row in range(start, min(start + size, len(table))):
            problem = table.problem(row)
            # Keyed by the weights too, so that sampling noise is independent between checkpoints.
            seeds = [seed_for("evaluate", weights_id, problem.id, n) for n in range(suite.samples)]
            request = Request(table.prompt(row), seeds, suite.top_p, suite.top_k)
            # But an environment that draws its own problem must give every checkpoint the same.
            batch.append(Assignment(problem, suite, request, environment_seed=seed_for("environment", problem.id)))
        yield batch


def _rows(group: Group) -> Iterator[dict[str, Any]]:
    for number, (episode, verdict) in enumerate(zip(group.episodes, group.verdicts, strict=True)):
        response = group.responses[number]
        course = group.courses[number] if group.courses else Course()
        yield {
            "problem_id": group.assignment.problem.id,
            "sample": number,
            "question": group.assignment.problem.question + response.observation,
            "gold": group.assignment.problem.answer,
            "response": response.text,
            "tokens": episode.completion,
            "finish_reason": episode.finish_reason,
            "verdict": verdict,
            "reward": None if verdict == "left out" else episode.reward,
            "answer": group.grades[number].answer,
            "extra": json.dumps(extra) if (extra := group.grades[number].extra) else None,
            "conversation": response.conversation,
            "observation": response.observation,
            "mask": episode.mask,
            "turns": course.turns,
            "ending": course.ending,
        }


def probe_budgets(
    store: Store,
    arm: Arm,
    long: Evaluation,
    collector: RolloutCollector,
    devices: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Cut stored samples at each thinking budget, make the model answer from there, and store the scores."""
    started, probes = paid_seconds(), arm.probes
    assert probes.suite
    table, per_problem = ProblemTable(store, probes.suite.problems), probes.budget_samples
    samples = [row for row in read_samples(store, long, _PROBED_COLUMNS).to_pylist() if row["sample"] < per_problem]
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
    key = budget_key(arm, long.weights_id)
    verdicts = np.reshape([row["verdict"] for row in rows], shape)
    probe = BudgetProbe(
        correct=(verdicts == "correct").sum(axis=2).tolist(),
        left_out=(verdicts == "left out").sum(axis=2).tolist() if "left out" in verdicts else [],
        mean_tokens=np.reshape([len(row["tokens"]) for row in rows], shape).mean(axis=(1, 2)).tolist(),
        ledger=ledger + Ledger(device_seconds=devices * (paid_seconds() - started)),
        files=put_samples(store, key, pyarrow.Table.from_pylist(rows)),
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
    started, table = paid_seconds(), ProblemTable(store, arm.probes.text)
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
        device_seconds=network.ranks.size * (paid_seconds() - started),
    )
    if network.ranks.is_leader:
        store.create(text_key(arm, weights_id), TextProbe(loss=losses, ledger=ledger))
