"""The reward that verl trains on: 1 if a response's last box holds the right answer, and otherwise 0."""

from verl.utils.reward_score import math_reward


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """Grade one response. verl passes these by name, along with `data_source` and `extra_info`."""
    # GSM8K's answers follow a worked solution, and some are written as 1,000.
    answer = ground_truth.rpartition("####")[2].strip().replace(",", "")
    return float(math_reward.compute_score(solution_str.replace(",", ""), answer))
