"""Serves Prefect's ephemeral application on the port that is given, until SIGINT."""

import gc
import signal
import sys
from types import FrameType

import uvicorn
from uvicorn.importer import import_from_string

from rlscale.components.system.child import LOOPBACK


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # A machine's shutdown sends SIGTERM to every process, and the run needs this one until it has ended.
        if sig != signal.SIGTERM:
            super().handle_exit(sig, frame)


if __name__ == "__main__":
    # The collector would only slow the import down.
    gc.disable()
    application = import_from_string("prefect.server.api.server:create_app")
    gc.freeze()
    gc.enable()
    _Server(uvicorn.Config(application, LOOPBACK, int(sys.argv[1]), factory=True, log_level="error")).run()
