"""Runs a Python module or a command, and ends it with all its descendants when standard input closes.

The parent holds the other end of that pipe, and the kernel closes it however the parent dies.
"""

import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def kill_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _exit_when_closed(descriptor: int) -> None:
    while os.read(descriptor, 1024):
        pass
    kill_descendants(os.getpid())
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_when_closed, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv = sys.argv[1:]
    if sys.argv[0] == "--command":
        # The command gets the signal too, and is given time to act on it.
        signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            subprocess.run(sys.argv[1:], check=False)
        finally:
            # Its orphans are no longer descendants, but they are still in this group.
            os.killpg(0, signal.SIGKILL)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
