"""rlscale's side: the worker's own trainer, loaded as a study loads it."""

import atexit
import json
import time
from pathlib import Path

import workloads
from rlscale.components.core.problem import Problem, Response
from rlscale.components.core.settings.schema import Study
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.runtime.protocol import Inspect
from rlscale.components.runtime.rank import Rank, resume_trainer
from rlscale.components.sampling.sampler import Request
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import store_at
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.system.ranks import Ranks


class Side:
    def __init__(self, load, folder, seed):
        self._load = load
        (file := Path(folder, "problems.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in load.problems))
        verifier = f"{workloads.__file__}:{load.reward}"
        study = Study(
            name="bench",
            models=workloads.MODEL,
            environments={"source": str(file), "verifier": verifier, "held_out": 0},
            recipes={
                "lr": workloads.LR,
                "prompts_per_step": load.prompts_per_step,
                "max_new_tokens": load.new_tokens,
                "kl": 0,
            },
            seeds=seed,
            tiers={"unit": "steps", "budgets": 1},
            suites={"data": {"source": "generator:largest_digit", "limit": 1}},
            precision=workloads.PRECISION,
            hardware={"sampling_batch": 64} | ({} if workloads.ON_GPU else {"micro_batch_tokens": 512}),
        )
        store = store_at(f"{folder}/store")
        [arm] = prepare_arms(store, study, prepare_pools(store, study)).arms
        history = ArmHistory(store, arm.id)
        history.begin(history.acquire(), arm.start_id)
        [base] = history.checkpoints()
        command = Inspect(store=store.address, arm=arm, hardware=study.hardware)
        self._rank = Rank(Ranks.join())
        atexit.register(self._rank.close)
        self._loaded = self._rank.load(command, store, base)
        pool = self._loaded.collector.pool
        pool.submit(verifier, problem=Problem("", "0"), response=Response("start the grader")).result()
        self._trainer = resume_trainer(command, store, self._loaded, base)
        self._prompt = ProblemTable(store, arm.environments[0].problems).prompt(0)
        self.model = self._loaded.network.policy.model

    def train(self, after_step):
        # Allocating the optimizer's state is start-up, here as for TRL.
        self._trainer.learners.state()
        while True:
            started = time.perf_counter()
            metrics = self._trainer.step().metrics
            if after_step(time.perf_counter() - started, metrics):
                return

    def evaluate(self):
        request = Request(self._prompt, list(range(workloads.EVALUATION_SAMPLES)))
        self._loaded.engine.sampler.sample([request], max_new_tokens=self._load.new_tokens, temperature=1.0)
