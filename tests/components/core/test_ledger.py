import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rlscale.components.core.ledger import Shape, step_cost
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.models.loading import shape_of
from support import tiny_policy


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("length", [16, 1000])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma", "gpt_neox", "gpt2", "mixtral"])
def test_the_formula_matches_torchs_counter(architecture, length):
    model = tiny_policy(architecture, attention="eager", experts_implementation="eager").model
    tokens = torch.randint(50, (1, length))
    nominal = step_cost(shape_of(model), Recipe(), [(length - 4, [4])]).flops_by_pass
    assert nominal["reference"] == pytest.approx(counted(lambda: model(tokens)), rel=0.01)
    assert nominal["update"] == pytest.approx(counted(lambda: model(tokens).logits.sum().backward()), rel=0.01)


def test_generation_matches_torchs_counter():
    policy = tiny_policy(attention="eager")
    model = policy.model

    def generate():
        cache = model(torch.randint(50, (1, 200)))[policy.cache_name]
        cache.batch_repeat_interleave(3)
        for _ in range(40):
            model(torch.randint(50, (3, 1)), **{policy.cache_name: cache})

    assert shape_of(model).generation(200, [40] * 3) == pytest.approx(counted(generate), rel=0.01)


def test_a_step_worked_out_by_hand():
    cost = step_cost(Shape(matmul_weights=100, attention_width=10), Recipe(updates_per_batch=2), [(3, [1, 2])])
    forward = 200 * (4 + 5) + 40 * (16 + 25)
    generation = 200 * (3 + 1 + 2) + 40 * (9 + 4 + 4 + 5)
    expected = {"generation": generation, "update": 3 * forward, "old_policy": forward, "reference": forward}
    assert (cost.flops_by_pass, cost.tokens, cost.samples, cost.steps) == (expected, 9, 2, 1)
