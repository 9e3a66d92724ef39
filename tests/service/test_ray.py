import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fake_vllm import vllm_python
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import open_store
from support import RLSCALE, SMALL, as_flags

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


pytestmark = pytest.mark.skipif(
    subprocess.run([*ISOLATED, "true"], capture_output=True).returncode != 0,
    reason="these run only in network namespaces of their own, and none can be made here",
)
TWO_MACHINES = """
unshare --net sleep 600 & far=$!
trap 'kill $far' EXIT
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
ip link add near type veth peer name far netns $far
ip address add 10.9.0.1/24 dev near && ip link set near up
nsenter -t $far -n sh -c 'ip address add 10.9.0.2/24 dev far && ip link set far up && ip link set lo up'
RANK=1 nsenter -t $far -n "$@" 10.9.0.2 &
RANK=0 "$@" 10.9.0.1
"""
JOIN = """
import os, sys
from rlscale.components.runtime.on_ray import gloo_interface
from rlscale.components.system.ranks import Ranks
os.environ.update(gloo_interface(sys.argv[2]), WORLD_SIZE="2")
ranks = Ranks.join(sys.argv[1])
interfaces = ranks.gather(os.environ.get("GLOO_SOCKET_IFNAME"))
if ranks.is_leader:
    print(*interfaces)
"""


def test_ranks_on_two_machines_meet_whatever_their_names_resolve_to(tmp_path):
    command = [*ISOLATED, "sh", "-ec", TWO_MACHINES, "-", sys.executable, "-c", JOIN, f"file://{tmp_path}/meet"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout == "near far\n", done.stderr


def test_arms_finish_on_two_nodes_with_a_server_beside_each_rank_or_on_a_node_of_its_own(tmp_path, home):
    vllm = f"python: {vllm_python(tmp_path)}, arguments: [--enforce-eager]"
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    studies = [
        ["name=pair", "seeds=[0, 1]", "hardware={launcher: ray, parallel_arms: 2}"],
        # Each node declares one CPU and one GPU, so neither two ranks nor a rank and a server can share one.
        ["name=wide", f"hardware={{launcher: ray, ranks: 2, nodes: 2, vllm: {{{vllm}}}}}"],
        ["name=apart", f"hardware={{launcher: ray, vllm: {{gpus: 1, {vllm}}}}}"],
    ]
    commands = [
        [*RLSCALE, "run", "smoke", "--json", *as_flags([*SMALL, "tiers.budgets=[2]", *each])] for each in studies
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        quiet = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        script = [sys.executable, Path(__file__).with_name("ray_cluster.py"), json.dumps(commands)]
        done = subprocess.run([*ISOLATED, *script], env=os.environ | quiet, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    pair, wide, apart = (json.loads(line)["arms"] for line in done.stdout.splitlines() if line.startswith("{"))
    assert [arm["status"] for arm in pair + wide + apart] == ["finished"] * 4
    assert len(list(home.glob("logs/*-vllm-*"))) == 3
    assert (
        sum(
            "shard" in name
            for name in ArmHistory(open_store(None, "wide"), wide[0]["id"]).checkpoints()[-1].optimizer.sha256
        )
        == 2
    )
