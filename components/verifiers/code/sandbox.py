"""Running the judge under bubblewrap."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.verifiers.code import judge
from rlscale.components.verifiers.verifier import Limits

MOST_OUTPUT_BYTES = 16_000_000
MOST_PROCESSES = 8
_NOBODY = 65534
_SYSTEM_PYTHON = Path("/usr/bin/python3")
_WITHOUT = (
    "To run model-written code with your own rights instead, set grading.sandbox to false "
    "(for `rlscale grade`, pass --no-sandbox)."
)


@dataclass(frozen=True)
class Outcome:
    output: bytes
    clean_exit: bool
    timed_out: bool


def run_program(sources: Sequence[str], stdin: str, limits: Limits, *, as_script: bool) -> Outcome:
    """Run a program under limits. As a script it reads `stdin`; otherwise the judge reads its tests from there."""
    resources = {
        "RLIMIT_AS": limits.memory_mb * 2**20,
        "RLIMIT_CPU": math.ceil(limits.seconds) + 1,
        "RLIMIT_FSIZE": MOST_OUTPUT_BYTES,
        "RLIMIT_NOFILE": 64,
        "RLIMIT_CORE": 0,
        # Outside a user namespace it would count all of the user's processes.
        **({"RLIMIT_NPROC": MOST_PROCESSES} if limits.sandbox else {}),
    }
    job = json.dumps({"sources": list(sources), "limits": resources, "as_script": as_script})
    with ExitStack() as stack:
        # Files, not pipes: the kernel caps their size, and nothing can block on them.
        given, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(f"{len(job):010d}{job}{stdin}".encode(errors="replace"))
        given.seek(0)
        command, options = _sandboxed() if limits.sandbox else _bare(stack)
        process = subprocess.Popen(
            command, stdin=given, stdout=output, stderr=errors, env={}, start_new_session=True, **options
        )
        timed_out = _wait(process, limits.seconds)
        output.seek(0)
        errors.seek(0)
        written = output.read(MOST_OUTPUT_BYTES)
        complaint = errors.read(300).decode(errors="replace").strip()
    # A program can wipe the mark, so only bubblewrap's own complaint shows that it never ran.
    if not written and not timed_out and complaint.startswith("bwrap:"):
        raise RlscaleError(complaint)
    return Outcome(written.removeprefix(judge.STARTED), process.returncode == 0, timed_out)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> bool:
    """Wait for a process, kill its group afterwards, and say whether the time ran out."""
    late = threading.Event()

    def end_group() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    def time_is_up() -> None:
        late.set()
        end_group()

    timer = threading.Timer(seconds, time_is_up)
    timer.start()
    try:
        process.wait()
    finally:
        timer.cancel()
        end_group()
    return late.is_set()


@cache
def _judge_command(python: Path) -> list[str]:
    # Not -I, which would ignore the fixed hash seed. The empty environment and the two flags do its job.
    script = f"import sys; sys.path[:] = filter(None, sys.path); exec({Path(judge.__file__).read_text()!r})"
    return [str(python), "-s", "-S", "-B", "-X", "utf8", "-c", script]


def _bare(stack: ExitStack) -> tuple[list[str], dict[str, Any]]:
    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    return ["/usr/bin/env", "PYTHONHASHSEED=0", *_judge_command(Path(sys.executable))], {"cwd": folder}


@cache
def _sandboxed() -> tuple[list[str], dict[str, Any]]:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise UserError(
            "Grading code needs the bubblewrap sandbox. Install it with `sudo apt-get install bubblewrap` "
            f"(or dnf, or from conda-forge). {_WITHOUT}"
        )
    python = _SYSTEM_PYTHON if _SYSTEM_PYTHON.exists() else Path(sys.executable).resolve()
    mounts = []
    for folder in map(Path, ("/usr/bin", "/usr/lib", "/usr/lib64", "/lib", "/lib64")):
        if folder.is_symlink():
            mounts += ["--symlink", str(folder.readlink()), str(folder)]
        elif folder.is_dir():
            mounts += ["--ro-bind", str(folder), str(folder)]
    if python != _SYSTEM_PYTHON:
        mounts += ["--ro-bind", sys.base_prefix, sys.base_prefix]
    command = [
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--as-pid-1"),
        *("--new-session", "--clearenv", "--setenv", "PYTHONHASHSEED", "0", "--cap-drop", "ALL"),
        *("--uid", str(_NOBODY), "--gid", str(_NOBODY), "--dev", "/dev", "--remount-ro", "/dev"),
        *("--size", str(2 * MOST_OUTPUT_BYTES), "--tmpfs", "/tmp", *mounts, "--chdir", "/tmp", "--remount-ro", "/"),
        *_judge_command(python),
    ]
    # The kernel ignores the limit on processes if root starts the sandbox.
    as_nobody = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.getuid() == 0 else {}
    return command, {"cwd": "/", **as_nobody}


def require_sandbox(limits: Limits) -> None:
    tests = json.dumps({"setup": [], "names": ["one"], "tests": ["assert one() == 1"]})
    patient = Limits(seconds=60, memory_mb=limits.memory_mb, sandbox=limits.sandbox)
    try:
        outcome = run_program(["def one(): return 1"], tests, patient, as_script=False)
        cause = None if outcome.output == judge.PASSED else "a test program failed; grading.memory_mb may be too low"
    except UserError:
        raise
    except (RlscaleError, OSError) as error:
        cause = str(error).rstrip(".")
    if cause:
        raise UserError(
            f"The sandbox does not work here ({cause}). It needs bubblewrap 0.8 or newer "
            f"(`sudo apt-get install bubblewrap`) and unprivileged user namespaces. {_WITHOUT}"
        )
