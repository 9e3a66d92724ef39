"""The time that `rlscale import` takes for 100 runs of 10,000 steps, with start-up and a new MLflow database.

python benchmarks/importing.py

With MLFLOW_TRACKING_URI set, it uses that server.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RUNS, STEPS = 100, 10_000

with tempfile.TemporaryDirectory() as folder:
    steps, rng, logs = np.arange(1, STEPS + 1), np.random.default_rng(0), Path(folder, "logs")
    logs.mkdir()
    for run in range(RUNS):
        reward = 0.2 + rng.uniform(0.2, 0.6) / (1 + (rng.uniform(500, 4000) / steps) ** 2)
        columns = np.c_[steps, np.c_[reward, 1 - reward, reward / 10, reward] + rng.normal(0, 0.02, (STEPS, 4))]
        columns[:, 4] *= 1000
        np.savetxt(logs / f"{run}.csv", columns, "%g", ",", header="step,reward,entropy,kl,length", comments="")
    for attempt in ("first", "again"):
        started, environment = time.perf_counter(), os.environ | {"RLSCALE_HOME": f"{folder}/home"}
        output = subprocess.check_output([sys.executable, "-m", "rlscale", "import", logs, "--json"], env=environment)
        added = sum(run["status"] == "added" for run in json.loads(output)["runs"])
        print(f"{attempt}: {added} runs added in {time.perf_counter() - started:.0f} s")
