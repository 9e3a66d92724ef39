"""Reading what the analyses need from the store, with the seeds of one model and recipe side by side."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.settings.schema import Source, Study
from rlscale.components.core.stages import mixture_of, stages_begun
from rlscale.components.drivers.checkpoints import tier_ends
from rlscale.components.drivers.registry import driver_of
from rlscale.components.evaluation.measurements import (
    BudgetProbe,
    Evaluation,
    Regrade,
    TextProbe,
    as_graded_so_far,
    as_if_all_judged,
    as_rewarded,
    budget_key,
    evaluation_key,
    find_scored,
    measurements,
    problem_scores,
    read_samples,
    regrade_key,
    text_key,
    unit_of,
)
from rlscale.components.models.locking import WarmStarted, warm_start_key
from rlscale.components.results.analyses.hacking import TwoVerifiers
from rlscale.components.results.analyses.samples import Samples, constant_answer, ks_up_to, majority_votes
from rlscale.components.results.analyses.section import resample, surely_positive
from rlscale.components.results.analyses.thinking import Budgets
from rlscale.components.scaling.curve import mean_of_seeds
from rlscale.components.scaling.diagnosis import Diagnosed, diagnose
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.health import Signal
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.store import DamagedStore, R, Store
from rlscale.components.study.forecasting.forecasts import StoredRuns, curve_with_misses
from rlscale.components.study.standing import collapse_of


class Evidence:
    """Holds what all seeds of one model and recipe have measured. Seeds with no trained score yet are left out."""

    def __init__(self, store: Store, study: Study, arms: Sequence[Arm]) -> None:
        self._store, self._study = store, study
        lines = {arm.id: ArmHistory(store, arm.id).checkpoints() for arm in arms}
        self.suites = [as_graded_so_far(store, arms[0], suite) for suite in arms[0].suites]
        measured = {arm.id: measurements(store, arm, self.suites[0], lines[arm.id]) for arm in arms}
        self.arms = [arm for arm in arms if len(measured[arm.id]) > 1]
        self._lines = [lines[arm.id] for arm in self.arms]
        self._measured = [measured[arm.id] for arm in self.arms]
        self.unit = unit_of(*self._measured)

    @cached_property
    def checkpoints(self) -> list[list[Checkpoint]]:
        """List the checkpoints that every seed has scored on every suite, as [seed][checkpoint]."""
        scored = [
            {c.step: c for c, _ in points if all(find_scored(self._store, arm, suite, c) for suite in self.suites[1:])}
            for arm, points in zip(self.arms, self._measured, strict=True)
        ]
        steps = [step for step in scored[0] if all(step in each for each in scored)] if scored else []
        return [[each[step] for step in steps] for each in scored]

    @property
    def has_curve(self) -> bool:
        return bool(self.arms) and len(self.checkpoints[0]) > 1 and self.checkpoints[0][0].step == 0

    @cached_property
    def compute(self) -> Floats:
        return np.asarray(
            np.mean([[each.ledger.spent(self.unit) for each in line] for line in self.checkpoints], axis=0)
        )

    @cached_property
    def diagnosed(self) -> Diagnosed:
        related = StoredRuns(self._store).related_to(self.arms, self.arms[0].suites[0].name, self._measured)
        curves = [
            curve_with_misses(self._store, arm, self.suites[0], points, self.unit)
            for arm, points in zip(self.arms, self._measured, strict=True)
        ]
        return diagnose(mean_of_seeds(curves), related if self.unit == "flops" else [])

    def per_problem(self, suite: SuiteProblems, counts: Callable[[Evaluation], list[int] | Floats]) -> Floats:
        """Return a count of the evaluations as a mean for one sample, as [seed, checkpoint, problem]."""
        found = [
            [counts(evaluation) for _, evaluation in measurements(self._store, arm, suite, line)]
            for arm, line in zip(self.arms, self.checkpoints, strict=True)
        ]
        return np.asarray(np.array(found) / suite.samples)

    def scores(self, suite: SuiteProblems) -> Floats:
        return self.per_problem(suite, lambda each: each.correct_of_all)

    @cached_property
    def trained_environments(self) -> list[str]:
        """Name the environments whose rewards any seed has trained on so far."""
        weights = [
            mixture_of(arm, stages_begun(arm.recipe, checkpoint.ledger))
            for arm, line in zip(self.arms, self._lines, strict=True)
            for checkpoint in line[:-1]
        ]
        is_trained = np.any(weights, axis=0)
        return [each.name for each, trained in zip(self.arms[0].environments, is_trained, strict=True) if trained]

    def suite_of(self, environment: str) -> SuiteProblems | None:
        """Return the suite that shows best how an environment's reward is earned: its own problems, if any has them."""
        graded = [
            (stated.data is not None, suite)
            for stated, suite in zip(self._study.suites, self.suites, strict=True)
            if self._study.environment_of(stated).name == environment and self._study.grades_as_in_training(stated)
        ]
        return min(graded, key=lambda each: each[0])[1] if graded else None

    def untrained_suites(self) -> list[SuiteProblems]:
        """Return the suites whose problems are of no source that the arms trained on.

        The main suite's own `data` is taken for a test set of the task that is trained on.
        """
        study, is_warm = self._study, self.arms[0].warm_start is not None
        # A warm start trains on every environment's worked solutions.
        trained = [_origin(each) for each in study.environments if is_warm or each.name in self.trained_environments]
        if main := study.suites[0].data:
            trained.append(_origin(main))
        return [
            suite
            for stated, suite in zip(study.suites, self.suites, strict=True)
            if _origin(stated.data or study.environment_of(stated)) not in trained
        ]

    def setbacks(self) -> list[str]:
        """Return a sentence for each seed whose score has fallen, or that a fault has stopped."""
        sentences = []
        for arm, points in zip(self.arms, self._measured, strict=True):
            first, last = problem_scores(points[0][1]), problem_scores(points[-1][1])
            if fault := ArmHistory(self._store, arm.id).head().stopped:
                sentences.append(f"{arm.name} stopped: {fault}")
            elif collapse := collapse_of(points):
                sentences.append(f"The score of {arm.name} {collapse}.")
            elif surely_positive(resample((first - last)[None])):
                sentences.append(f"The score of {arm.name} fell from {first.mean():.3f} to {last.mean():.3f}.")
        return sentences

    def query_flops(self, tokens: float, samples: int = 1) -> float:
        shape, prompt = self.arms[0].model.shape, round(self.arms[0].suites[0].problems.mean_prompt)
        low = int(tokens)
        return float(
            np.interp(tokens, [low, low + 1], [shape.generation(prompt, [n] * samples) for n in (low, low + 1)])
        )

    def serving_flops(self) -> Floats:
        """Return the FLOPs of one query, as [checkpoint, draw]."""
        lengths = resample(self.per_problem(self.suites[0], lambda each: each.tokens)).clip(min=1)
        grid = np.linspace(lengths.min(), lengths.max(), 32)
        return np.asarray(np.interp(lengths, grid, [self.query_flops(each) for each in grid]))

    def pretraining_flops(self) -> float | None:
        arm = self.arms[0]
        model = next(model for model in self._study.models if model.name == arm.model_name)
        stated = model.pretraining_flops or 6 * arm.model.parameters * (model.pretraining_tokens or 0)
        warm = self._store.find(warm_start_key(arm), WarmStarted)
        return stated + (warm.ledger.flops if warm else 0) if stated or model.source == "scratch" else None

    def steps(self) -> list[list[dict[str, float]]]:
        return [
            [
                step.metrics | {"bits_per_million_tokens": 1e6 * step.metrics["reward_bits"] / step.metrics["length"]}
                for checkpoint in line
                for step in checkpoint.steps
            ]
            for line in self._lines
        ]

    def logged_signals(self) -> list[dict[str, Signal]]:
        """Return what another trainer logged of each seed's entropy, KL and lengths."""
        logs = (driver_of(self._store, self._study, arm).describe().log for arm in self.arms)
        return [{name: each.signal() for name, each in log.signals.items()} for log in logs if log]

    def two_verifiers(self, suite: SuiteProblems) -> TwoVerifiers:
        """Return the scores of both verifiers on a suite that has a strict one."""
        found = self._all(self.checkpoints, lambda arm, weights: regrade_key(arm, suite, weights), Regrade)
        hacked = [[as_if_all_judged(each.hacked, each.not_compared, suite.samples) for each in line] for line in found]
        return TwoVerifiers(
            rewarded=self.scores(as_rewarded(suite)),
            strict=self.scores(suite),
            hacked=np.array(hacked) / suite.samples,
            offenders=found[0][-1].offenders,
        )

    def budgets(self) -> Budgets | None:
        probes = self.arms[0].probes
        if probes.fewer_tokens:
            return self._under_limits(probes.fewer_tokens, [each.max_new_tokens for each in probes.fewer_tokens])
        found = self._all(self._stages, budget_key, BudgetProbe) if probes.budgets else [[]]
        if len(found[0]) < 2:
            return None
        correct = np.array([[each.correct_of(probes.budget_samples) for each in line] for line in found])
        return self._budgets(probes.budgets, correct, np.array([[each.mean_tokens for each in line] for line in found]))

    def by_turns(self) -> Budgets | None:
        suites = self.arms[0].probes.fewer_turns
        return self._under_limits(suites, [each.agent.max_turns for each in suites if each.agent]) if suites else None

    def _under_limits(self, suites: list[SuiteProblems], limits: list[int]) -> Budgets | None:
        """Read an agent's scores on one suite under rising limits, of which the last is the suite's own."""
        found = [self._all(self._stages, partial(_key_on, suite), Evaluation) for suite in suites]
        if (stages := min(len(lines[0]) for lines in found)) < 2:
            return None
        grid = [[[lines[seed][stage] for lines in found] for stage in range(stages)] for seed in range(len(self.arms))]
        correct = np.array([[[each.correct_of_all for each in row] for row in line] for line in grid])
        tokens = np.array([[[np.mean(each.tokens) for each in row] for row in line] for line in grid])
        return self._budgets(limits[:-1], correct, tokens / suites[0].samples)

    def _budgets(self, limits: list[int], correct: Floats, tokens: Floats) -> Budgets:
        stages = correct.shape[1]
        return Budgets(
            stages=self._stage_names[:stages],
            flops=self._stage_compute[:stages],
            limits=limits,
            scores=correct / self.arms[0].probes.budget_samples,
            tokens=tokens.mean(axis=0),
        )

    def without_budgets(self) -> Budgets:
        """Present the curve as one budget, in which each checkpoint thinks for as long as it likes."""
        lengths = self.per_problem(self.suites[0], lambda each: each.tokens).mean(axis=(0, 2))
        scores = self.scores(self.suites[0])
        return Budgets(
            [str(c.step) for c in self.checkpoints[0]], self.compute, [], scores[:, :, None], lengths[:, None]
        )

    def samples(self) -> Samples | None:
        suite = self.arms[0].probes.suite
        if suite is None or not self._study.probes.samples:
            return None
        found = self._all(self._stages, partial(_key_on, suite), Evaluation)
        if len(found[0]) < 2:
            return None
        votes, habit = None, None
        if any(sum(each.answered) for line in found for each in line):
            with suppress(DamagedStore):
                votes = np.array([[self._votes(each, suite) for each in line] for line in found])
                last = [self._answers(line[-1]) for line in found]
                habit = constant_answer(last, suite.samples)
        correct = np.array([[each.correct_of_all for each in line] for line in found], dtype=float)
        stages = len(found[0])
        flops = self._stage_compute[:stages]
        tokens = np.mean([[np.mean(each.tokens) for each in line] for line in found], axis=0) / suite.samples
        return Samples(
            self._stage_names[:stages], suite.samples, correct, votes, habit, flops.tolist(), tokens.tolist()
        )

    def first_and_last_samples(self) -> Samples:
        """Return the main suite's own samples, of the base model and of the last checkpoint."""
        n = self.suites[0].samples
        return Samples(["Base model", "Last"], n, n * self.scores(self.suites[0])[:, [0, -1]])

    def text_loss(self) -> Floats | None:
        found = self._all(self._stages, text_key, TextProbe) if self.arms[0].probes.text else [[]]
        return np.array([[each.loss for each in line] for line in found]) if len(found[0]) > 1 else None

    @cached_property
    def _stages(self) -> list[list[Checkpoint]]:
        """List, for each seed, the base model and the end of each tier that all seeds have evaluated."""
        by_tier = []
        for arm, line in zip(self.arms, self._lines, strict=True):
            ends = tier_ends(driver_of(self._store, self._study, arm).tiers(line), line)
            evaluated = {checkpoint.step: checkpoint for checkpoint in line if checkpoint.evaluated}
            by_tier.append([evaluated.get(0), *(end and evaluated.get(end.steps) for end in ends)])
        # Keyed by step, since one step can end several tiers.
        stages = {
            stage[0].step: stage
            for each in zip(*by_tier, strict=False)
            if all(each) and (stage := list(filter(None, each)))
        }
        return [list(line) for line in zip(*stages.values(), strict=True)]

    @property
    def _stage_compute(self) -> Floats:
        return np.asarray(np.mean([[each.ledger.spent(self.unit) for each in line] for line in self._stages], axis=0))

    @property
    def _stage_names(self) -> list[str]:
        return ["Base model", *(f"Step {checkpoint.step}" for checkpoint in self._stages[0][1:])]

    def _all(self, lines: list[list[Checkpoint]], key_of: Callable[[Arm, str], str], kind: type[R]) -> list[list[R]]:
        """Read a record for each [seed][checkpoint], up to the first checkpoint that any seed lacks it for."""
        columns = []
        for checkpoints in zip(*lines, strict=False):
            keys = (key_of(arm, each.weights_id) for arm, each in zip(self.arms, checkpoints, strict=True))
            found = [record for key in keys if (record := self._store.find(key, kind))]
            if len(found) < len(self.arms):
                break
            columns.append(found)
        return [[column[seed] for column in columns] for seed in range(len(self.arms))]

    def _answers(self, evaluation: Evaluation) -> tuple[list[str | None], list[bool]]:
        """Return each sample's answer, and whether it is right."""
        table = read_samples(self._store, evaluation, ["answer", "verdict"]).to_pydict()
        return table["answer"], [verdict == "correct" for verdict in table["verdict"]]

    def _votes(self, evaluation: Evaluation, suite: SuiteProblems) -> Floats:
        """Return the chance that a majority vote is right, as [k, problem]."""
        (answers, right), n = self._answers(evaluation), suite.samples
        return np.array(
            [majority_votes(answers[i : i + n], right[i : i + n], ks_up_to(n)) for i in range(0, len(right), n)]
        ).T


def _origin(source: Source) -> dict[str, Any]:
    """Describe where problems come from. Two splits of one data set have the same origin."""
    return source.model_dump(include={"source", "subset", "options"})


def _key_on(suite: SuiteProblems, arm: Arm, weights_id: str) -> str:
    return evaluation_key(arm, suite, weights_id)
