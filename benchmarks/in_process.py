"""Running a study as the flows do, but in this process, which on a tiny model is several times as fast."""

import io
from contextlib import closing, redirect_stderr
from pathlib import Path

import torch

from rlscale.components.core.settings.schema import Study
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.runtime.rank import Rank
from rlscale.components.storage.store import store_at
from rlscale.components.study.manifest import register
from rlscale.components.study.prepare import prepare_arms
from rlscale.components.study.runner import ArmRunner, StudyRun
from rlscale.components.study.scheduling import rounds
from rlscale.components.system.display import Display


def run_here(study: Study, folder: Path) -> StudyRun:
    """Run a study in a store that has no other studies beside it, whose runs its forecasts could lean on."""
    torch.set_num_threads(1)
    store = store_at(str(folder / "alone"))
    with redirect_stderr(io.StringIO()), closing(Rank()) as rank:
        register(store, manifest := prepare_arms(store, study, prepare_pools(store, study)))
        run = StudyRun(store, manifest, Display())
        for arms, tier in rounds(run):
            for runner in (ArmRunner(run, arm, rank) for arm in arms):
                if runner.has_work(tier):
                    runner.advance(tier)
    return run
