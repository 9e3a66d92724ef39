"""The study's problems as a task set for prime-rl. The reward is 1 if the last box holds the right answer."""

import random

import pyarrow.parquet as pq
import verifiers.v1 as vf

# This is how verifiers finds the task set.
__all__ = ["Problems"]


class ProblemData(vf.TaskData):
    answer: str


class Problem(vf.Task[ProblemData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        # GSM8K's answers follow a worked solution.
        answer = self.data.answer.rpartition("####")[2].strip()
        return float(vf.verify_boxed_math_answer(trace.last_reply, answer))


class ProblemsConfig(vf.TasksetConfig):
    train_file: str = ""
    seed: int = 0


class Problems(vf.Taskset[Problem, ProblemsConfig]):
    def load(self) -> list[Problem]:
        """Read the problems and shuffle them, since prime-rl takes them in the order given."""
        rows = pq.read_table(self.config.train_file, columns=["prompt", "answer"]).to_pylist()
        random.Random(self.config.seed).shuffle(rows)
        return [Problem(ProblemData(idx=index, **row), self.config.task) for index, row in enumerate(rows)]
