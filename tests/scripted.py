"""A driver whose arms follow given curves, so that a whole sweep is scheduled, stored and reported with no model."""

import shutil
import time
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow.parquet

from rlscale.components.core.arm import suite_id
from rlscale.components.core.hashing import content_id, seed_for
from rlscale.components.core.ledger import Ledger, sampling_cost, step_cost
from rlscale.components.drivers.checkpoints import CheckpointDriver, budget_of, tier_ends
from rlscale.components.drivers.driver import Description
from rlscale.components.drivers.registry import DRIVERS
from rlscale.components.evaluation.measurements import SAMPLE_COLUMNS, SAMPLES_FILE, Evaluation
from rlscale.components.storage.history import Checkpoint, Lease, StepRecord, checkpoint_id
from rlscale.components.storage.manifest import register
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system.display import Display
from rlscale.components.system.sharing import DeviceClock
from rlscale.components.training.schedule import next_grid_step

FLOPS_A_SECOND = 1e9
START = 0.1
NAMES = "abcd"
RECIPES = [{"name": name, "lr": 10**-n, "prompts_per_step": 32, "max_new_tokens": 1} for n, name in enumerate(NAMES)]
SWEEP = [
    f"recipes={RECIPES}",
    "suites.samples=32",
    "checkpoints={first_step: 1, per_doubling: 2}",
    "tiers.budgets=[11, 23, 45]",
    f"prices={{gpu_hour: 7200, training_flops_per_second: {FLOPS_A_SECOND}}}",
]


@dataclass(frozen=True)
class Script:
    """A score that rises to a ceiling, half of the way by the step `midpoint`."""

    ceiling: float
    midpoint: float = 8
    collapses_at: float = np.inf

    def score(self, step):
        if step >= self.collapses_at:
            return 0.0
        return START + (self.ceiling - START) * step**2 / (step**2 + self.midpoint**2)


def timed(cost):
    return cost + Ledger(device_seconds=cost.flops / FLOPS_A_SECOND)


def cost_of_a_step(arm):
    recipe, prompt = arm.recipe, int(arm.environments[0].problems.mean_prompt)
    group = prompt, [recipe.max_new_tokens] * recipe.samples_per_prompt
    return timed(step_cost(arm.model.shape, recipe, [group] * recipe.prompts_per_step))


class ScriptedDriver(CheckpointDriver):
    trains = True
    scripts = {}
    """By the recipe's name."""

    def advance(self, limit):
        line = self.history.checkpoints()
        tiers, parent = self.tiers(line), line[-1]
        tier_end = budget_of(tiers, tier_ends(tiers, line).index(None) + 1)
        grid_step = next_grid_step(self.study.checkpoints, parent.step)
        ledger, steps, is_due = parent.ledger, [], False
        while not is_due and not (steps and limit.is_reached_by(ledger)):
            metrics = {"reward": self._score_at(ledger.steps), "reward_bits": 0.5, "length": 1.0}
            steps.append(StepRecord(cost=cost_of_a_step(self.arm), metrics=metrics, time=time.time()))
            ledger += steps[-1].cost
            is_due = ledger.steps >= grid_step or tier_end.is_reached_by(ledger)
        name, weights_id = checkpoint_id(ledger.steps), content_id([self.arm.id, ledger.steps])
        files = self.store.put_files(
            f"{self.history.prefix}/files/{name}-weights", lambda folder: (folder / "config.json").write_text("{}")
        )
        checkpoint = Checkpoint(
            id=name,
            parent=parent.id,
            time=time.time(),
            ledger=ledger,
            steps=steps,
            evaluated=is_due or limit.is_scored,
            weights_id=weights_id,
            weights=files,
            optimizer=None,
        )
        self.history.commit(self.lease, checkpoint)
        self.commands.lane.steps_trained += len(steps)

    def describe(self):
        return Description(settings={"ceiling": self.scripts[self.arm.recipe.name].ceiling})

    def score(self, work):
        suite, weights_id = work.suite, work.checkpoint.weights_id
        problems, samples = suite.problems.count, suite.samples
        luck = np.random.default_rng(seed_for("scripted", weights_id))
        group = int(suite.problems.mean_prompt), [suite.max_new_tokens] * samples
        no_samples = SAMPLE_COLUMNS.empty_table()
        files = self.store.put_files(
            work.key.removesuffix(".json"),
            lambda folder: pyarrow.parquet.write_table(no_samples, folder / SAMPLES_FILE),
        )
        evaluation = Evaluation(
            weights_id=weights_id,
            suite_id=suite_id(suite, self.arm),
            time=time.time(),
            samples_per_problem=samples,
            correct=luck.binomial(samples, self._score_at(work.checkpoint.step), problems).tolist(),
            answered=[samples] * problems,
            tokens=[samples] * problems,
            truncated=0,
            timeouts=0,
            errors=0,
            ledger=timed(sampling_cost(self.arm.model.shape, [group] * problems)),
            files=files,
        )
        self.store.create(work.key, evaluation)

    def _score_at(self, step):
        return self.scripts[self.arm.recipe.name].score(step)


def no_worker():
    return SimpleNamespace(
        clock=DeviceClock(), holds_devices=False, cancelled=False, close=lambda: None, wind_down=lambda: None
    )


@contextmanager
def following(scripts):
    with patch.dict(DRIVERS, scripted=ScriptedDriver), patch.object(ScriptedDriver, "scripts", scripts):
        yield


def copy_of(prepared, folder):
    """Copy a store that holds a study's problems and model, but none of its arms."""
    return shutil.copytree(prepared.address, folder, ignore=shutil.ignore_patterns("arms", "study.json"))


def scripted_run(store, manifest, study):
    """Register those of a prepared study's arms that have a script, under other settings, and return their run."""
    wanted = [arm for arm in manifest.arms if arm.recipe.name in ScriptedDriver.scripts and arm.seed in study.seeds]
    arms = [arm.model_copy(update={"driver": "scripted"}) for arm in wanted]
    register(store, manifest := manifest.model_copy(update={"study": study, "arms": arms}))
    return StudyRun(store, manifest, Display(), None)


class Killed(BaseException):
    pass


@contextmanager
def killed_after(writes, store):
    """Let a store take so many writes and then none, not even a lease's release, as if its process had been killed."""
    swap, counted = store.backend.swap, iter(range(writes))

    def swap_until_killed(*arguments):
        if next(counted, None) is None:
            raise Killed
        return swap(*arguments)

    with patch.object(store.backend, "swap", swap_until_killed):
        yield


def leases_of_the_dead():
    """The killed runs' leases name this process, which lives on."""
    return patch.object(Lease, "is_live", lambda _: False)
