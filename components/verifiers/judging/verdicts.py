"""A study's judge, whose verdicts and bill are kept in the store so that no sample is judged or paid for twice."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id, digest
from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.core.records import Record
from rlscale.components.core.settings.grading import ANY_REVISION, Judge
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.judging.endpoint import EndpointJudge
from rlscale.components.verifiers.judging.judged import Case, Judged, Ruling
from rlscale.components.verifiers.judging.messages import request_for, token_limit
from rlscale.components.verifiers.judging.reward_model import RewardModel, reward_model_version

# Raise this when the same settings would show a judge something else, or give another reward for a reply that was read.
JUDGE_VERSION = 1
_LONGEST_REASON = 2000
_SECONDS_BETWEEN_WRITES = 5.0


class Bill(Record):
    """What a judge has been paid. A ledger lacks the calls for work that failed or was lost, and a bill has them."""

    calls: int = 0
    estimated_calls: int = 0
    """The calls whose tokens the endpoint did not report."""
    output_tokens: int = 0
    money: float = 0.0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in self})


def _bill_of(store: Store, folder: str) -> Bill:
    return store.find(f"{folder}/bill.json", Bill) or Bill()


def total_bill(store: Store) -> Bill:
    """Add up the bills of all the judges that a store has had."""
    return sum((_bill_of(store, f"verdicts/{name}") for name in store.backend.children("verdicts")), Bill())


class RunningBill:
    """Adds to a judge's stored bill every few seconds, and whenever no sample is waiting for a verdict."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._key = store, f"{folder}/bill.json"
        self._lock = threading.Lock()
        self._unwritten, self._waiting, self._written_at = Bill(), 0, time.monotonic()

    def open_sample(self) -> None:
        with self._lock:
            self._waiting += 1

    def close_sample(self, cost: Bill) -> None:
        with self._lock:
            self._waiting -= 1
            self._unwritten += cost
            is_due = not self._waiting or time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES
            if not (is_due and self._unwritten.calls):
                return
            due, self._unwritten, self._written_at = self._unwritten, Bill(), time.monotonic()
        self._store.update(self._key, Bill, lambda so_far: (so_far or Bill()) + due)


class StoredVerdict(Record):
    reward: float
    reason: str


class LockedVersion(Record):
    """What the endpoint called the model behind a judge's first verdict."""

    model: str


def judge_identity(store: Store, settings: Judge) -> str:
    """Identify a judge by its model, rubric and sampling. Its address, key, prices and limits are no part of that."""
    if settings.reward_model:
        return f"reward model v{JUDGE_VERSION} {reward_model_version(store, settings)}"
    return f"judge v{JUDGE_VERSION} {content_id([request_for(settings), settings.show_answer, settings.scale])}"


def reply_tokens(store: Store, settings: Judge) -> float:
    """Return the length to price an endpoint's reply at: its limit, or what it has averaged if it thinks for longer."""
    bill = _bill_of(store, _folder(judge_identity(store, settings)))
    return max(token_limit(request_for(settings)), bill.output_tokens / max(bill.calls, 1))


def _folder(identity: str) -> str:
    return f"verdicts/{content_id(identity)}"


class StudyJudge(Judged):
    def __init__(self, store: Store, settings: Judge, ranks: int) -> None:
        self._store, self._settings = store, settings
        self.version = judge_identity(store, settings)
        self._folder = _folder(self.version)
        self._bill = RunningBill(store, self._folder)
        self._locked: LockedVersion | None = None
        self._judge = RewardModel(store, settings) if settings.reward_model else EndpointJudge(settings)
        at_once = 1 if settings.reward_model else max(1, settings.concurrency // ranks)
        self._threads = ThreadPoolExecutor(at_once, "rlscale-judging")

    def submit(self, problem: Problem, response: Response) -> Future[Grade]:
        self._bill.open_sample()
        return self._threads.submit(self._grade, Case.of(problem, response))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._judge.close()

    def _grade(self, case: Case) -> Grade:
        name = digest(self._judge.inputs(case))
        key, paid = f"{self._folder}/{name[:2]}/{name[2:32]}.json", Bill()
        try:
            if stored := self._store.find(key, StoredVerdict):
                return _grade_of(stored)
            ruling = self._judge.rule(case)
            paid = Bill(
                calls=ruling.calls,
                estimated_calls=ruling.estimated_calls,
                output_tokens=ruling.output_tokens,
                money=self._settings.money(ruling.input_tokens, ruling.output_tokens),
            )
        finally:
            self._bill.close_sample(paid)
        cost = {
            "judge_calls": ruling.calls,
            "judge_input_tokens": ruling.input_tokens,
            "judge_output_tokens": ruling.output_tokens,
            "judge_money": paid.money,
        }
        if ruling.reward is None:
            return Grade(0.0, failure="left out", cause=ruling.reason, judge_cost=cost)
        self._require_same_model(ruling)
        # If another rank was first with the same sample, its verdict stands.
        verdict = self._store.create(key, StoredVerdict(reward=ruling.reward, reason=ruling.reason[:_LONGEST_REASON]))
        return replace(_grade_of(verdict), judge_cost=cost)

    def _require_same_model(self, ruling: Ruling) -> None:
        """Stop if a provider has put another model behind the judge's name, since its rewards would be mixed in."""
        settings = self._settings
        # An endpoint that only repeats the name says nothing of the version.
        if ruling.model in ("", settings.model) or settings.revision == ANY_REVISION:
            return
        self._locked = self._locked or self._store.create(
            f"{self._folder}/model.json", LockedVersion(model=ruling.model)
        )
        if ruling.model != (locked := self._locked.model):
            raise UserError(
                f"The judge {settings.model} gave its stored verdicts as {locked!r}, and now replies as "
                f"{ruling.model!r}, so the run stopped before using its rewards. To go on with the first, set the "
                f"judge's revision to {locked!r}. To start new arms with the second, set its model to "
                f"{ruling.model!r}. If they are one model, set its revision to {ANY_REVISION}."
            )


def _grade_of(verdict: StoredVerdict) -> Grade:
    return Grade(verdict.reward, extra={"judge_reason": verdict.reason} if verdict.reason else {})
