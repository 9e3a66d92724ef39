"""A real Slurm of two nodes, in namespaces that hold only loopback. Wrappers on PATH carry its commands there."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
SETTINGS = {
    "ClusterName": "rlscale",
    "SlurmctldHost": "localhost(127.0.0.1)",
    "SlurmUser": "root",
    "AuthInfo": "socket={folder}/munge.socket",
    "StateSaveLocation": "{folder}",
    "SlurmdSpoolDir": "{folder}/%n",
    "SlurmctldPidFile": "{folder}/slurmctld.pid",
    "SlurmdPidFile": "{folder}/%n.pid",
    "SlurmctldLogFile": "{folder}/slurmctld.log",
    "SlurmdLogFile": "{folder}/%n.log",
    "ProctrackType": "proctrack/linuxproc",
    "MpiDefault": "none",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SlurmdParameters": "config_overrides",
    "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
    "MinJobAge": "3600",
    "NodeName": "node[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[6821-6822] CPUs=4",
    "PartitionName": "main Nodes=ALL Default=YES MaxTime=2:00:00",
}
# Slurm resolves names only on a machine that has some address besides 127.0.0.1.
START = """
ip link set lo up && ip address add 192.0.2.1/32 dev lo && hostname localhost && cd "$0"
mungekey --create --keyfile key
munged --force --key-file key --socket "$0/munge.socket" --pid-file "$0/munge.pid" --log-file "$0/munge.log" \
  --seed-file "$0/seed"
slurmctld && slurmd -N node1 && slurmd -N node2
echo started && read -r _
"""


@contextmanager
def slurm_cluster():
    """Yield the variables with which any process reaches the cluster. All its daemons and jobs end with the block."""
    with tempfile.TemporaryDirectory(prefix="slurm") as name:
        (folder := Path(name)).chmod(0o755)
        lines = [f"{key}={value.format(folder=folder)}\n" for key, value in SETTINGS.items()]
        (folder / "slurm.conf").write_text("".join(lines))
        variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}"}
        apart = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-ec", START]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*apart, name], env=os.environ | variables, **pipes) as daemons:
            assert daemons.stdout.readline() == "started\n"
            [inside] = psutil.Process(daemons.pid).children()
            (folder / "bin").mkdir()
            for client in CLIENTS:
                enter = f'exec nsenter --target {inside.pid} --net --uts {shutil.which(client)} "$@"'
                (folder / "bin" / client).write_text(f"#!/bin/sh\n{enter}\n")
                (folder / "bin" / client).chmod(0o755)
            look, deadline = [folder / "bin/sinfo", "--noheader", "--format=%D %t"], time.monotonic() + 120
            while subprocess.run(look, env=os.environ | variables, capture_output=True).stdout != b"2 idle\n":
                assert time.monotonic() < deadline, (folder / "slurmctld.log").read_text()
                time.sleep(0.3)
            yield variables
