"""The reward that OpenRLHF trains on: 1 if a response's last box holds the right answer, and otherwise 0."""

import torch
from openrlhf.utils import extract_boxed_answer, grade_answer


def reward_func(queries: list[str], prompts: list[str], labels: list[str]) -> dict[str, torch.Tensor]:
    """Grade some queries, each of which is a prompt followed by its response."""
    rewards = []
    for query, prompt, label in zip(queries, prompts, labels, strict=True):
        given = extract_boxed_answer(query.removeprefix(prompt))
        # GSM8K's answers follow a worked solution.
        answer = label.rpartition("####")[2].strip()
        rewards.append(float(grade_answer(given, answer)))
    return {"rewards": torch.tensor(rewards)}
