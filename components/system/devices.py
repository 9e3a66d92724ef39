"""This machine's GPUs, and claims on them that end with the process that holds them."""

import ctypes
import os
import platform
import resource
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from rlscale.components.core.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def _gpus() -> list[tuple[str, str, float]]:
    """List each GPU's index, UUID and bytes. The driver is asked, since torch takes seconds to import."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = [line.split(", ") for line in listing.stdout.splitlines() if listing.returncode == 0]
    return [(index, uuid, float(size) * 2**20 if size.isdigit() else 0.0) for index, uuid, size in rows]


def visible_gpus() -> list[str]:
    """List the GPUs that may be used, by UUID where it is known, so that none can be claimed under two names."""
    uuids = {index: uuid for index, uuid, _ in _gpus()}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = list(uuids) if listed is None else [name.strip() for name in listed.split(",")]
    return [uuids.get(name, name) for name in names if name not in ("", "-1")]


def smallest_gpu_bytes() -> float | None:
    return min((size for _, uuid, size in _gpus() if size and uuid in visible_gpus()), default=None)


def claim_gpus(count: int, held: ExitStack) -> list[str] | None:
    """Claim all the GPUs asked for, or return None. Taking only some could leave two arms each waiting with half."""
    if 0 < len(visible_gpus()) < count:
        raise UserError(
            f"An arm needs {count} GPUs on this machine, which has {len(visible_gpus())}. "
            "Lower hardware.ranks or hardware.vllm.gpus, or use the slurm or the ray launcher."
        )
    # Open to all and not sticky, since filelock refuses another user's file directly in the temporary folder.
    with suppress(FileExistsError):
        (claims := Path(tempfile.gettempdir(), "rlscale-gpus")).mkdir()
        claims.chmod(0o777)
    claimed: list[str] = []
    with ExitStack() as attempt:
        for gpu in visible_gpus():
            path = claims / gpu.replace("/", "-")
            with suppress(Timeout):
                attempt.enter_context(FileLock(path, timeout=0, mode=0o666, thread_local=False))
                claimed.append(gpu)
            if len(claimed) == count:
                held.push(attempt.pop_all())
                return claimed
    return None if visible_gpus() else []


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def raise_open_file_limit() -> int:
    """Let this process open as many files as the system allows, and return how many that is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard if hard > 0 else 10240), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' memory. Taking it anew from the kernel costs a tenth of an update on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
