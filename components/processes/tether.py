"""Runs a Python module, and ends it with all its descendants when standard input closes.

The parent holds the other end of that pipe, and the kernel closes it however the parent dies.
"""

import os
import runpy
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
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
