import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from learning import assert_same_gradient, backward, make_groups, make_learners, nudged
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.training.loop import estimate_advantages
from support import tiny_policy


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"algorithm": "grpo"}, {"loss_type": "grpo", "beta": 0.04}),
        ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        (
            {"algorithm": "gspo"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        (
            {"algorithm": "scalerl", "normaliser": "token", "ratio_cap": 1.2},
            {"loss_type": "cispo", "epsilon_high": 1.2},
        ),
    ],
    ids=lambda settings: settings.get("algorithm", ""),
)
def test_loss_and_gradient_are_trls(ours, theirs, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    learners = make_learners(
        Recipe(**ours, samples_per_prompt=4, max_new_tokens=9, updates_per_batch=2, temperature=0.7)
    )
    experience = estimate_advantages(learners, make_groups(temperature=0.7))
    nudged(learners.policy.network.policy)
    loss = backward(learners, experience)["loss"]

    nudged(tiny_policy()).model.save_pretrained(tmp_path)
    settings = {"max_completion_length": 9, "temperature": 0.7, "use_bias_correction_kl": False, **theirs}
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings)
    prompts = Dataset.from_dict({"prompt": ["1"]})
    trainer = GRPOTrainer(str(tmp_path), lambda **_: [], config, prompts, processing_class=character_tokenizer())

    def padded(rows, side="right"):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)

    episodes = experience.episodes
    inputs = {
        "prompt_ids": padded([each.prompt for each in episodes], "left"),
        "prompt_mask": padded([[1] * len(each.prompt) for each in episodes], "left"),
        "completion_ids": padded([each.completion for each in episodes]),
        "completion_mask": padded([[1] * len(each.completion) for each in episodes]),
        "advantages": torch.stack([each[0] for each in experience.advantages]),
        "old_per_token_logps": padded(experience.old_logprobs),
        "ref_per_token_logps": padded(experience.reference_logprobs or experience.old_logprobs),
        "num_items_in_batch": torch.tensor(sum(len(each.completion) for each in episodes)),
    }
    expected = trainer.compute_loss(trainer.model.eval(), inputs)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradient(learners.policy.network.policy.model, trainer.model)
