"""The built-in tools, and what a study with tools is refused for."""

import json
import random
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from agents import TALLY, Scripted, agent_study, assignments, calling_model, collecting, play
from rlscale.components.core.errors import UserError
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.generators import TreasureHunts
from rlscale.components.environments.tools.built_in import TreasureHunt, calculator
from rlscale.components.models.locking import WarmStarted, load_tokenizer, warm_start_key
from rlscale.components.study.planning.plan import plan_study
from support import climb, prepare, write_jsonl


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return calling_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("expression", "value"),
    [("0.1 + 0.2", "0.3"), ("2^70", str(2**70)), ("7 / 2", "3.5"), ("sqrt(16) - comb(5, 2)", "-6"), ("2 ** -1", "0.5")],
)
def test_the_calculator(expression, value):
    assert calculator(expression) == value


@given(st.integers(), st.integers(), st.integers().filter(bool))
def test_the_calculator_is_exact(a, b, c):
    assert Fraction(calculator(f"({a} * {b} - {c}) / {c} * {c}")) == a * b - c


@pytest.mark.parametrize(
    "expression", ["9**9**9", "__import__('os')", "().__class__", "1/0", "factorial(10**9)", "'a'*9"]
)
def test_the_calculator_refuses_all_but_bounded_arithmetic(expression):
    with pytest.raises(ValueError):
        calculator(expression)


def test_the_python_tool_runs_in_the_sandbox(store, model, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    programs = ["print('a')\n6 * 7", "x = 1\n1 / 0", f"open('{secret}').read()", "while True: pass"]
    tools = "environments={source: 'generator:arithmetic', tools: python, tool_seconds: 3, verifier: exact, limit: 400}"
    study = agent_study(model, tools, "recipes.max_new_tokens=500")
    group, _, tokenizer = play(store, study, *([f"<call>python({code!r})</call>", "."] for code in programs))
    printed, failed, pried, _ = (tokenizer.decode(each.completion) for each in group.episodes)
    assert (
        "<result>a\n42</result>" in printed and "Line 2: ZeroDivisionError" in failed and "FileNotFoundError" in pried
    )
    assert [each.ending for each in group.courses] == ["answer"] * 3 + ["tool_time"]


@given(st.integers())
def test_a_treasure_is_at_the_end_of_its_trail_and_in_no_question(seed):
    problem, game = TreasureHunts(give_up=0.5).draw(random.Random(seed)), TreasureHunt()
    game.reset(**problem.facts["row"])
    found = problem.question[-1]
    while found.isalpha():
        found = game.open(found)
    assert found == problem.answer and not any(map(str.isdigit, problem.question))


@pytest.mark.parametrize(
    ("source", "setting", "message"),
    [
        ("def f(x): return x", "tools='{}:f'", "type hints, and a docstring"),
        ("class E: pass", "environment_factory='{}:E'", "no method `reset`"),
        ("class E:\n def reset(self, **row): pass", "environment_factory='{}:E'", "get_reward"),
        (
            "class E:\n def reset(self, level): pass\n def get_reward(self): return 0",
            "environment_factory='{}:E'",
            "level",
        ),
        (
            "class E:\n def reset(self): pass\n def get_reward(self): 1 / 0",
            "environment_factory='{}:E'",
            "ZeroDivision",
        ),
        ("def add():\n 'Adds.'", "tools='{}:add'", "both named add"),
        ("", "tools=calculater", "Did you mean 'calculator'"),
        ("", "strict_verifier=environment", "a suite of its own"),
        ("", "openenv=http://127.0.0.1:1", "not both"),
    ],
)
def test_a_mistake_in_the_tools_is_named_by_plan(store, model, tmp_path, source, setting, message):
    (file := tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        plan_study(store, agent_study(model, f"environments.{setting.format(file)}"))


@pytest.mark.parametrize("secrets", [[None] * 60, list(range(50)) + [0] * 10], ids=["equal rows", "a hidden column"])
def test_rows_with_one_prompt_are_still_many_problems(store, model, tmp_path, secrets):
    rows = [{"prompt": [{"role": "user", "content": "Play."}], "secret": each} for each in secrets]
    study = agent_study(model, f"environments.source={write_jsonl(tmp_path / 'rows.jsonl', rows)}")
    training, suite = prepare(store, study).data
    assert (training.kept, suite.kept) == ((52, 8) if secrets[0] is None else (42, 8))


def test_an_arm_is_named_by_its_tools_and_limits_and_not_by_their_place(store, model, tmp_path):
    [first] = prepare(store, agent_study(model)).arms
    (moved := tmp_path / "moved.py").write_text(TALLY.read_text())
    elsewhere = f"environments.environment_factory={moved}:Tally"
    assert prepare(store, agent_study(model, elsewhere)).arms[0].id == first.id
    changes = ["max_turns=4", "tool_seconds=1", "max_tool_tokens=99", "tools=calculator"]
    ids = {first.id, *(prepare(store, agent_study(model, f"environments.{each}")).arms[0].id for each in changes)}
    moved.write_text(TALLY.read_text().replace("+= amount", "-= amount"))
    assert len(ids | {prepare(store, agent_study(model, elsewhere)).arms[0].id}) == 6


def test_plan_shows_the_prompt_with_what_the_reset_adds_and_an_unused_reward(store, model):
    plan = plan_study(store, agent_study(model, "environments.verifier=format"))
    [prompts] = plan.previews[0].prompts.values()
    assert all("add(amount: integer)" in each and "The total is" in each for each in prompts)
    assert any("reward of its own" in note for note in plan.notes)
    assert plan.arms[0].usage_left.tool_seconds is None


def test_a_warm_start_learns_only_the_models_turns_of_a_worked_conversation(store, model, tmp_path):
    def row(number, calls=None):
        call = {"type": "function", "function": {"name": "calculator", "arguments": f'{{"expression": "{number}"}}'}}
        turns = [
            {"role": "assistant", "content": None, "tool_calls": calls or [call]},
            {"role": "tool", "content": "7"},
        ]
        return {"question": f"Q{number}", "answer": "7", "trace": [*turns, {"role": "assistant", "content": "7"}]}

    def study(rows):
        data = f"environments={{source: {write_jsonl(tmp_path / 'rows.jsonl', rows)}, tools: calculator, held_out: 1}}"
        return agent_study(model, data, "models.warm_start={steps: 1, batch: 2}", "tiers.budgets=[1]")

    [arm] = climb(store, study([row(number) for number in range(5)])).arms
    ledger = store.get(warm_start_key(arm), WarmStarted).ledger
    assert ledger.completion_tokens == 2 * (len("<call>calculator(expression='0')</call>7") + 2)
    assert ledger.environment_tokens == 2 * len("\n<result>7</result>\n")
    for calls in (["calculator"], [{"name": None}], [{"name": ""}]):
        with pytest.raises(UserError, match="each with a name"):
            prepare(store, study([row(1), row(2, calls)]))
    with pytest.raises(UserError, match="role is 'function_call'"):
        prepare(store, study([row(1), row(2) | {"trace": [{"role": "Function_call", "content": "x"}]}]))


def test_the_agent_preset_has_its_tool_and_its_control_has_the_same_problems_without(store):
    with_tool, without = (
        prepare(store, rlscale.load_study("agent", ["environments.limit=600", *more])).arms[0]
        for more in ([], ["environments.environment_factory=null", "probes={}"])
    )
    assert with_tool.suites[0].agent and not without.suites[0].agent
    assert (
        ProblemTable(store, with_tool.suites[0].problems).problems()
        == ProblemTable(store, without.suites[0].problems).problems()
    )


GAMES = '''
import random

class Shelf:
    def fetch(self) -> str:
        """Fetches."""
        return "fetched"

class Guess:
    def __init__(self):
        self.fetch = Shelf().fetch

    def reset(self):
        return f"Puzzle {random.random()}"

    @staticmethod
    def secret() -> int:
        """Gives the answer away."""

    @classmethod
    def rules(cls) -> str:
        """Shows the rules."""
        return "the rules"

    @property
    def costly(self):
        raise RuntimeError

    def get_reward(self):
        return 1

class Count:
    def reset(self):
        return f"Count {random.random()}"

    def count(self) -> str:
        """Counts."""
        return "counted"

BOTH = {"guess": Guess, "count": Count}

def half(completions, **kwargs):
    return [0.5] * len(completions)
'''


@pytest.fixture
def games(tmp_path):
    (file := tmp_path / "games.py").write_text(GAMES)
    return file


def results_of(response):
    return [each["content"] for each in json.loads(response.conversation) if each["role"] == "tool"]


def test_an_environments_tools_are_its_bound_methods(store, model, games):
    game = f"environments={{environment_factory: '{games}:Guess', limit: 8, held_out: 2}}"
    study = agent_study(model, game, "recipes.max_new_tokens=300")
    group, _, tokenizer = play(store, study, ["<call>[rules(), fetch(), secret()]</call>", "."])
    assert re.findall(r"^(\w+)\(\):", tokenizer.decode(group.episodes[0].prompt), re.MULTILINE) == ["fetch", "rules"]
    assert results_of(group.responses[0]) == ["the rules", "fetched", "{'error': 'Tool secret not found.'}"]


def test_each_row_chooses_its_environment_from_a_dict(store, model, games, tmp_path):
    def study_of(names, verifiers):
        rows = write_jsonl(tmp_path / "rows.jsonl", [{"environment": name} for name in names] * 6)
        both = f"environment_factory: '{games}:BOTH', source: '{rows}', held_out: 2, verifier: {verifiers}"
        return agent_study(model, f"environments={{{both}}}", "recipes.max_new_tokens=300")

    verifiers = f"[{{name: environment, score: true}}, {{name: '{games}:half', score: true}}]"
    [arm] = prepare(store, study := study_of(["guess", "count"], verifiers)).arms
    tokenizer = load_tokenizer(store, arm.model)
    sampler = Scripted(tokenizer, [["<call>[rules(), count()]</call>", "."]] * 10, arm.model.end_tokens[0])
    with collecting(store, study, arm, sampler, at_once=1) as collector:
        groups = collector.roll_out(assignments(store, arm, 10, 1), 300, 1.0)
    seen = {
        (
            group.assignment.problem.facts["row"]["environment"],
            *re.findall(r"^(\w+)\(\):", tokenizer.decode(group.episodes[0].prompt), re.MULTILINE),
            *(text for text in results_of(group.responses[0]) if "not found" not in text),
            group.grades[0].reward,
        )
        for group in groups
    }
    assert seen == {("guess", "fetch", "rules", "the rules", 1.5), ("count", "count", "counted", 0.5)}
    with pytest.raises(UserError, match=r"must be one of: guess, count.*it is gues in some row"):
        prepare(store, study_of(["gues", "count"], verifiers))
    with pytest.raises(UserError, match=r"'count' of 'rows' has no method `get_reward`"):
        prepare(store, study_of(["guess", "count"], "environment"))


def test_an_arm_whose_bare_arguments_may_be_text_or_not_is_apart_from_a_stored_one(store, model, tmp_path):
    source = 'def find(site: str | None):\n """Finds.\n\n Args:\n  site: Where.\n """'
    (file := tmp_path / "mine.py").write_text(source)
    agent = prepare(store, agent_study(model, f"environments.tools={file}:find")).arms[0].environments[0].agent
    stored = agent.model_copy(update={"toolbox": agent.toolbox.model_copy(update={"has_text_unions": False})})
    for form, is_same in (("hermes", True), ("qwen_xml", False)):
        new, old = (each.model_copy(update={"call_format": form}).identity() for each in (agent, stored))
        assert (new == old) == is_same
