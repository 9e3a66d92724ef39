"""Submitting, finding and cancelling Slurm jobs. A job is known by its unique name, and no accounting is needed.

submitit asks sacct for a job's state and pickles its work, and PSI/J cannot find a job whose id was never learnt.
"""

import math
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.settings.hardware import Hardware, Slurm, slurm_seconds

STARTED_VARIABLE = "RLSCALE_JOB_STARTED"
_CORES_FOR_A_GPU = 4
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)


class SlurmUnavailable(RlscaleError):
    """Slurm did not answer, so nothing is known of any job."""


@dataclass(frozen=True)
class JobState:
    id: str
    state: str
    seconds: float
    """How long it has run since it last started."""
    nodes: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def waiting(self) -> str | None:
        """A sentence on why the job has not started, if it has not."""
        if self.state in ("RUNNING", "COMPLETING", *_ENDED):
            return None
        return f"Slurm job {self.id} is in the queue" + ("" if self.reason == "None" else f" ({self.reason})")


def environment() -> dict[str, str]:
    """Return this process's variables, without those of any Slurm job that it runs in, which would bind new jobs."""
    return {name: value for name, value in os.environ.items() if name == "SLURM_CONF" or not name.startswith("SLURM_")}


def _call(*words: str, script: str = "") -> str:
    try:
        # In a session of its own, so that Ctrl-C cannot cut a submit or a cancel short.
        done = subprocess.run(
            words, input=script, capture_output=True, text=True, env=environment(), start_new_session=True
        )
    except FileNotFoundError:
        raise UserError(
            f"hardware.launcher is slurm, but this machine has no {words[0]}. Run rlscale on a login node of the "
            "cluster, or set the launcher to local."
        ) from None
    if done.returncode:
        raise SlurmUnavailable(" ".join(done.stderr.split()).rstrip("."))
    return done.stdout


def find(name: str) -> JobState | None:
    """Return a job's state, or None if it was never submitted or Slurm has forgotten it since it ended."""
    listed = _call("squeue", "--me", "--noheader", "--all", "--states=all", f"--name={name}", "--format=%i|%T|%M|%N|%r")
    for line in listed.splitlines():
        job_id, state, used, nodes, reason = line.strip().split("|", 4)
        return JobState(job_id, state, slurm_seconds(used) if used[:1].isdigit() else 0, nodes, reason)
    return None


def cancel(name: str) -> None:
    _call(*cancel_command(name))


def cancel_command(name: str) -> list[str]:
    return ["scancel", f"--user={os.getuid()}", f"--name={name}"]


def host_names(nodes: str) -> list[str]:
    return _call("scontrol", "show", "hostnames", nodes).split()


def after_setup(settings: Slurm, words: Sequence[str]) -> str:
    """Write a script that runs the user's set-up and then a command. What the set-up prints goes to the log."""
    setup = ["{", *settings.setup, "} >&2 </dev/null"] if settings.setup else []
    started = f"export {STARTED_VARIABLE}=$(date +%s.%N)"
    return "\n".join(["#!/bin/bash", "set -e", started, *setup, f"exec {shlex.join(words)}", ""])


def submit(name: str, hardware: Hardware, script: str, log: Path, seconds: float | None, flags: Sequence[str]) -> None:
    """Queue a job for an arm's nodes, which may run for at most so many seconds."""
    settings = hardware.slurm
    try:
        most_seconds, has_gpus = _partition(settings)
        devices = (hardware.ranks[0] + hardware.vllm.gpus) // hardware.nodes
        words = [f"--nodes={hardware.nodes}", "--ntasks-per-node=1", *flags]
        if hardware.device == "gpu" or (hardware.device == "auto" and has_gpus):
            words += [f"--gpus-per-node={devices}", f"--cpus-per-task={devices * _CORES_FOR_A_GPU}"]
        else:
            words.append(f"--cpus-per-task={devices}")
        words += [
            f"--{key}={value}" for key, value in settings.model_dump(include={"partition", "account"}).items() if value
        ]
        words += settings.options
        limits = [each for each in (seconds, settings.time and slurm_seconds(settings.time)) if each]
        if limits:
            words.append(f"--time={math.ceil(min(*limits, most_seconds) / 60)}")
        # Slurm would read a % in the log's path as a pattern.
        words += [f"--job-name={name}", f"--output={str(log).replace('%', '%%')}", "--open-mode=append"]
        _call("sbatch", *words, script=script)
    except SlurmUnavailable as refusal:
        # A reply can be lost after the job was queued.
        if "timed out" not in str(refusal) or find(name) is None:
            raise UserError(f"Slurm refused the job: {refusal}. Correct hardware.slurm, and run again.") from None


def _partition(settings: Slurm) -> tuple[float, bool]:
    """Return a partition's longest time, past which a job would wait for ever, and whether it has GPUs."""
    rows = [line.split("|") for line in _call("sinfo", "--noheader", "--all", "--format=%P|%l|%G").splitlines()]
    wanted = (settings.partition or "").split(",")
    own = [row for row in rows if row[0].rstrip("*") in wanted or (not settings.partition and row[0].endswith("*"))]
    limits = [slurm_seconds(limit) if limit[:1].isdigit() else math.inf for _, limit, _ in own]
    return max(limits, default=math.inf), any("gpu" in resources for _, _, resources in own)
