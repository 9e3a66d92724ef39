"""The adapter, against real OpenEnv servers."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from agents import agent_study, calling_model, held_out_and_trained, play
from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.results.reading import analyse_study
from rlscale.components.system.child import Child, free_port
from rlscale.components.system.display import Display
from rlscale.tasks.data import build_arms, split_problems
from support import climb, prepare

PYTHON = os.environ.get("RLSCALE_TEST_OPENENV")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set RLSCALE_TEST_OPENENV to a Python that has openenv")


@contextmanager
def serving(kind, port=None, goal=50):
    port, script = port or free_port(), Path(__file__).parents[1] / "openenv_servers.py"
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}

    server = Child("openenv", "--command", [PYTHON, str(script), kind, str(port), str(goal)], quiet)
    try:
        server.wait_until_serving(f"http://127.0.0.1:{port}/health")
        sizes = "held_out: 8" if kind == "riddle" else "held_out: 16, train_on_held_out: true"
        yield server, f"environments={{openenv: 'http://127.0.0.1:{port}', limit: 200, max_turns: 3, {sizes}}}"
    finally:
        if server.alive:
            server.stop()


def test_a_model_learns_in_a_server_with_fewer_sessions_than_episodes(store, tmp_path):
    model = calling_model(tmp_path / "model", [f"step({n})" for n in range(-10, 30)])
    with serving("tally") as (server, environment):
        study = agent_study(model, environment, "recipes.lr=3e-3", "tiers.budgets=[12]", "suites.samples=4")
        [arm] = analyse_study(store, climb(store, study)).arms
        assert arm.gain.low > 0.1 and arm.curve[-1].endings["done"] == arm.curve[-1].score
        assert not any(point.ungraded or point.left_out for point in arm.curve)

        study = agent_study(model, environment, "recipes.max_new_tokens=300")
        group, sampler, tokenizer = play(store, study, ["<call>step('much')</call>", "<call>step(50)</call>"])
        seen = tokenizer.decode(sampler.requests[0][-1])
        assert "The total is" in seen and "amount: Input should be a valid integer" in seen and "secret" not in seen
        assert (group.verdicts, group.courses[0].ending) == (["correct"], "done")

        with pytest.raises(RlscaleError, match=r"environment 'episodes' failed.*was lost"):
            play(store, study, [lambda: server.stop() or "<call>step(1)</call>"])
    with pytest.raises(UserError, match=r"no OpenEnv server answers.*Start the server"):
        prepare(store, study)


def test_the_tools_of_an_mcp_environment_are_offered_by_name(store, tmp_path):
    with serving("echo") as (_, environment):
        study = agent_study(calling_model(tmp_path / "model"), environment, "recipes.max_new_tokens=400")
        _, sampler, tokenizer = play(store, study, ["<call>shout('hi')</call>", "."], ["<call>shout()</call>", "."])
    heard, refused = (tokenizer.decode(each[-1]) for each in sampler.requests)
    assert "shout(words: string): Says it louder." in heard and "<result>HI</result>" in heard and "'error'" in refused


def test_a_server_trains_on_no_held_out_problem_and_cannot_change_unseen(store, tmp_path):
    def start(study):
        return build_arms.fn(store, Display(), study, split_problems.fn(store, Display(), study), False)

    model, port = calling_model(tmp_path / "model", [f"step({n})" for n in range(-10, 30)]), free_port()
    with serving("riddle", port) as (_, environment):
        climb(store, study := agent_study(model, environment, "tiers.budgets=[1]", "suites.samples=4"))
        start(study)
        held_out, groups = held_out_and_trained(store, study, "step(0)")
    with serving("riddle", port, goal=1), pytest.raises(UserError, match=r"has changed.*raise the version"):
        start(study)
    assert not held_out & set().union(*groups)
