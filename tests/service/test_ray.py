import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import open_store
from support import RLSCALE, SMALL, as_flags

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def test_two_arms_and_a_two_node_arm_finish_on_two_nodes(tmp_path):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray is tested only in a loopback-only network namespace, and none can be made here")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    studies = [
        ["name=pair", "seeds=[0, 1]", "hardware={launcher: ray, parallel_arms: 2}"],
        # Each node has one CPU, so two ranks cannot share one.
        ["name=wide", "hardware={launcher: ray, ranks: 2, nodes: 2}"],
    ]
    commands = [[*RLSCALE, "run", "smoke", "--json", *as_flags(SMALL + each)] for each in studies]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        quiet = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        script = [sys.executable, Path(__file__).with_name("ray_cluster.py"), json.dumps(commands)]
        done = subprocess.run([*ISOLATED, *script], env=os.environ | quiet, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    pair, wide = (json.loads(line)["arms"] for line in done.stdout.splitlines() if line.startswith("{"))
    assert [arm["status"] for arm in pair + wide] == ["finished"] * 3
    assert (
        sum(
            "shard" in name
            for name in ArmHistory(open_store(None, "wide"), wide[0]["id"]).checkpoints()[-1].optimizer.sha256
        )
        == 2
    )
