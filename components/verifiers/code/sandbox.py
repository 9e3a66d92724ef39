"""Running a program, or the judge, under bubblewrap, with a Python and the libraries that it may import."""

import json
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.verifiers.code import channel, judge, start
from rlscale.components.verifiers.code.python_tests import LIBRARIES, for_the_judge
from rlscale.components.verifiers.verifier import Limits

MOST_OUTPUT_BYTES = 16_000_000
MOST_PROCESSES = 8
_NOBODY = 65534
_LIBRARY_FOLDER = "/libraries"
_VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_WITHOUT = (
    "To run model-written code with your own rights instead, set grading.sandbox to false "
    "(for `rlscale grade`, pass --no-sandbox)."
)

_THEIR_PARTS = ("_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
SYSTEM_PYTHON = Path("/usr/bin/python3")


@dataclass(frozen=True)
class Outcome:
    output: bytes
    clean_exit: bool
    timed_out: bool


def run_program(
    sources: Sequence[str], stdin: str, limits: Limits, *, as_script: bool, deep_recursion: bool = False
) -> Outcome:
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
    with ExitStack() as stack:
        # Files, not pipes: the kernel caps their size, and nothing can block on them.
        job, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        given, output = (stack.enter_context(_stream(mode, is_named=as_script)) for mode in ("w+b", "a+b"))
        command, options = _sandboxed() if limits.sandbox else _bare(stack)
        libraries = _LIBRARY_FOLDER if limits.sandbox else _linked_libraries(stack)
        settings = {
            "limits": resources,
            "deep_recursion": deep_recursion,
            "libraries": [libraries],
            "judge": {} if as_script else _judge_modules(),
        }
        for file, text in ((job, json.dumps({"sources": list(sources), **settings})), (given, stdin)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        if as_script and limits.sandbox:
            # There is no /proc in the sandbox, and /dev/stdin and its kin are links into it.
            streams = ["--ro-bind", given.name, "/proc/self/fd/0", "--bind", output.name, "/proc/self/fd/1"]
            command = [command[0], *streams, "--symlink", os.devnull, "/proc/self/fd/2", *command[1:]]
        process = subprocess.Popen(
            [*command, str(job.fileno())],
            stdin=given,
            stdout=output,
            stderr=errors,
            pass_fds=[job.fileno()],
            env={},
            start_new_session=True,
            **options,
        )
        timed_out = _wait(process, limits.seconds)
        output.seek(0)
        errors.seek(0)
        written = output.read(MOST_OUTPUT_BYTES)
        complaint = errors.read(300).decode(errors="replace").strip()
    # A program can wipe the mark, so only bubblewrap's own complaint shows that it never ran.
    if not written and not timed_out and complaint.startswith("bwrap:"):
        raise RlscaleError(complaint)
    return Outcome(written.removeprefix(start.STARTED), process.returncode == 0, timed_out)


def _stream(mode: str, *, is_named: bool) -> IO[bytes]:
    """Open a temporary file. A script's streams have names, so that the sandbox can mount them."""
    if not is_named:
        return tempfile.TemporaryFile(mode)
    file = tempfile.NamedTemporaryFile(mode, prefix="rlscale-", dir=public_folder())  # noqa: SIM115
    if os.getuid() == 0:
        os.fchown(file.fileno(), _NOBODY, _NOBODY)
    return file


def _wait(process: subprocess.Popen[bytes], seconds: float) -> bool:
    """Wait for a process, kill its group afterwards, and say whether the time ran out."""

    def end_group() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    deadline = time.monotonic() + seconds
    timer = threading.Timer(seconds, end_group)
    timer.start()
    try:
        process.wait()
    finally:
        timer.cancel()
        end_group()
    return time.monotonic() >= deadline


@cache
def _judge_modules() -> dict[str, str]:
    return {module.__name__: Path(str(module.__file__)).read_text() for module in (channel, judge)}


@cache
def _start_command(python: Path) -> list[str]:
    # Not -I, which would ignore the fixed hash seed. The empty environment and the two flags do its job.
    script = f"import sys; sys.path[:] = filter(None, sys.path); exec({Path(start.__file__).read_text()!r})"
    return [str(python), "-s", "-S", "-B", "-X", "utf8", "-X", "int_max_str_digits=0", "-c", script]


def _bare(stack: ExitStack) -> tuple[list[str], dict[str, Any]]:
    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    variables = [f"{name}={value}" for name, value in _VARIABLES.items()]
    return ["/usr/bin/env", *variables, *_start_command(Path(sys.executable))], {"cwd": folder}


def _linked_libraries(stack: ExitStack) -> str:
    """Offer the sandbox's libraries and no others, so that a program earns the same with and without it."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    for path in library_paths():
        Path(folder, path.name).symlink_to(path)
    return folder


@cache
def _sandboxed() -> tuple[list[str], dict[str, Any]]:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise UserError(
            "Grading code needs the bubblewrap sandbox. Install it with `sudo apt-get install bubblewrap` "
            f"(or dnf, or from conda-forge). {_WITHOUT}"
        )
    python, parts = sandbox_python()
    mounts = []
    for folder in map(Path, ("/usr/bin", "/usr/lib", "/usr/lib64", "/lib", "/lib64")):
        if folder.is_symlink():
            mounts += ["--symlink", str(folder.readlink()), str(folder)]
        elif folder.is_dir():
            mounts += ["--ro-bind", str(folder), str(folder)]
    parts, libraries = [part for part in parts if not part.is_relative_to("/usr/lib")], library_paths()
    places = [*parts, *(Path(_LIBRARY_FOLDER, path.name) for path in libraries)]
    for source, place in zip(mountable([*parts, *libraries]), places, strict=True):
        mounts += ["--ro-bind", str(source), str(place)]
    variables = [word for name, value in _VARIABLES.items() for word in ("--setenv", name, value)]
    command = [
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--as-pid-1"),
        *("--new-session", "--clearenv", *variables, "--cap-drop", "ALL"),
        *("--uid", str(_NOBODY), "--gid", str(_NOBODY), "--dev", "/dev", "--remount-ro", "/dev"),
        *("--size", str(2 * MOST_OUTPUT_BYTES), "--tmpfs", "/tmp", *mounts, "--chdir", "/tmp", "--remount-ro", "/"),
        *_start_command(python),
    ]
    # The kernel ignores the limit on processes if root starts the sandbox.
    as_nobody = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.getuid() == 0 else {}
    return command, {"cwd": "/", **as_nobody}


def require_sandbox(limits: Limits) -> None:
    tests = json.dumps(for_the_judge((), ("assert one() == 1",), ("one",)))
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


@cache
def library_paths() -> list[Path]:
    """Return the folders and files of the libraries, with the shared objects that numpy's wheel keeps beside it."""
    origins = [Path(spec.origin) for name in (*LIBRARIES, *_THEIR_PARTS) if (spec := find_spec(name)) and spec.origin]
    paths = [origin.parent if origin.stem == "__init__" else origin for origin in origins]
    return [*paths, *paths[0].parent.glob("numpy.libs")]


def sandbox_python() -> tuple[Path, list[Path]]:
    """Return a Python that can load our numpy, and what of it lies outside the system's folders."""
    prefix, name = Path(sys.base_prefix), f"python{sysconfig.get_python_version()}"
    if SYSTEM_PYTHON.resolve().name == name and not (prefix / "conda-meta").exists():
        return SYSTEM_PYTHON, []
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    return python, [python, Path(sysconfig.get_path("stdlib")), *(prefix / "lib").glob("*.so*")]


def is_public(path: Path) -> bool:
    is_reachable = all(each.stat().st_mode & stat.S_IXOTH for each in path.resolve().parents)
    return is_reachable and bool(path.stat().st_mode & stat.S_IROTH)


def public_folder() -> Path:
    """Return a folder for temporary files that the sandbox's user can reach."""
    usual = Path(tempfile.gettempdir())
    return usual if os.getuid() != 0 or is_public(usual) else Path("/tmp")


def mountable(paths: list[Path]) -> list[Path]:
    """Return the paths, or copies of those that root keeps private: under root, the sandbox starts as nobody."""
    private = [path for path in paths if os.getuid() == 0 and not is_public(path)]
    if not private:
        return paths
    version = content_id([[str(each), each.stat().st_mtime_ns] for each in private])
    copies = public_folder() / f"rlscale-python-{version}"
    if not copies.exists():
        with tempfile.TemporaryDirectory(dir=copies.parent) as staging:
            _copy_for_all(private, Path(staging, "copies"))
            try:
                Path(staging, "copies").rename(copies)
            except OSError:
                if not copies.is_dir():
                    raise
    if copies.lstat().st_uid != 0:
        raise RlscaleError(f"{copies} belongs to another user, so the sandbox cannot trust it. Remove it")
    return [copies / _copy_name(path) if path in private else path for path in paths]


def _copy_name(path: Path) -> str:
    return f"{path.parent.name}-{path.name}"


def _copy_for_all(paths: list[Path], folder: Path) -> None:
    folder.mkdir()
    unused = shutil.ignore_patterns("site-packages", "test", "tests")
    for path in paths:
        if path.is_dir():
            shutil.copytree(path, folder / _copy_name(path), ignore=unused)
        else:
            shutil.copy2(path, folder / _copy_name(path))
    for each in (folder, *folder.rglob("*")):
        each.chmod(0o755)
