"""An environment that draws its own problems does not train on the held-out ones."""

import json
import random
import threading
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from agents import agent_study, calling_model, held_out_and_trained
from rlscale.components.core.errors import UserError
from support import prepare, write_jsonl

GAME = '''
import random, time, uuid

class Game:
    def __init__(self):
        self.episodes = self.peeks = 0

    def reset(self, **row):
        self.episodes += 1
        self.started, self.ticket, self.rng = time.time(), uuid.uuid4().hex, random.Random()
        {draw}

    def peek(self) -> int:
        """Shows the number."""
        self.peeks += 1
        return self.number

    def get_reward(self):
        return 0
'''
SHOWN = "self.number, self.luck = random.randrange({}), random.random(); return f'Say {{self.number}}.'"
HIDDEN = "self.seed, self.number = random.random(), random.randrange({}); return 'Guess.'"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return calling_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def study_of(tmp_path, model):
    def make(draw, *more):
        (file := tmp_path / "game.py").write_text(GAME.format(draw=draw))
        game = f"environments={{environment_factory: '{file}:Game', limit: 100, held_out: 8}}"
        return agent_study(model, game, "recipes.samples_per_prompt=2", "suites.samples=1", *more)

    return make


@pytest.mark.parametrize("draw", [SHOWN, HIDDEN], ids=["in the prompt", "hidden"])
def test_no_training_episode_is_on_a_held_out_problem(store, study_of, draw):
    held_out, groups = held_out_and_trained(store, study_of(draw.format(30)), "peek()")
    trained = set().union(*groups)
    assert not held_out & trained and len(trained) > 15
    assert all(len(group) == 1 for group in groups)


def test_rows_that_differ_only_in_a_seed_are_dropped_if_they_give_a_held_out_problem(store, study_of, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Guess.", "seed": n} for n in range(60)])
    study = study_of("self.number = row['seed'] % 30", f"environments.source={rows}")
    held_out, groups = held_out_and_trained(store, study, "peek()")
    assert set().union(*groups) == set(range(30)) - held_out


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (HIDDEN.format(5), r"too few distinct problems.*gave 5, .*Lower held_out to 1, .*train_on_held_out"),
        ("self.number = self.rng.randrange(10**9)", r"one seed is not compared \(.*number.*global generator"),
    ],
    ids=["few", "not seeded"],
)
def test_an_environment_whose_problems_cannot_be_kept_apart_is_refused(store, study_of, draw, message):
    with pytest.raises(UserError, match=message):
        prepare(store, study_of(draw))


@pytest.mark.parametrize(("problems", "is_same"), [(10**12, True), (30, False)])
def test_an_arm_is_new_only_if_its_training_drew_held_out_problems(store, study_of, problems, is_same):
    draw = SHOWN.format(problems)
    [unchecked] = prepare(store, study_of(draw, "environments.train_on_held_out=true")).arms
    assert (prepare(store, study_of(draw)).arms[0].id == unchecked.id) == is_same


def test_a_single_fixed_task_is_said_to_be_scored_on_what_it_trains_on(store, model, tmp_path):
    (file := tmp_path / "one.py").write_text("class One:\n def reset(self): return 'Go.'\n def get_reward(self): ...")
    study = agent_study(model, f"environments={{environment_factory: '{file}:One', limit: 6, held_out: 2}}")
    assert "4 flagged (the environment has one problem" in prepare(store, study).data[0].sentence()


def test_a_state_is_told_by_its_values_wherever_they_lie():
    from rlscale.components.environments.tools.worker import state_of

    @dataclass(slots=True)
    class Board:
        cells: object

    class Holder:
        def __init__(self, value):
            self.board, self.itself, self.lock = Board(value), self, threading.Lock()
            self.rng, self.draws = random.Random(), np.random.default_rng()

    values = [1, "1", None, [1, 2], [[1], 2], {1, 2}, {1, 3}, {"a": 1}, {"b": 1}, Fraction(1, 3), np.eye(2), np.ones(4)]
    once, again = ([json.dumps(state_of(Holder(value))) for value in values] for _ in range(2))
    assert once == again and len(set(once)) == len(values)
