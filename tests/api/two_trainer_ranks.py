"""One rank of a real TRL run that is to stop once it has reached a target. It writes down its last step."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import rlscale
from other_trainers import trl_trainer

base, output = map(Path, sys.argv[1:])
trainer = trl_trainer(base, output, max_steps=200, ddp_backend="gloo")
rlscale.ForecastCallback(stop=True, target=0.1).attach(trainer)
trainer.train()
(output / f"{os.environ['RANK']}.json").write_text(str(trainer.state.global_step))
