"""Pointing Prefect at a server for the length of a run."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from rlscale.components.core.errors import UserError
from rlscale.components.system.home import prefect_password

_SECONDS_TO_SETTLE = 8.0


def pointed_at(address: str) -> AbstractContextManager[object]:
    """Point Prefect at the server in PREFECT_API_URL, or with our password at one that we started."""
    if address == os.environ.get("PREFECT_API_URL"):
        return temporary_settings({PREFECT_API_URL: address})
    return temporary_settings({PREFECT_API_URL: address, PREFECT_API_AUTH_STRING: prefect_password()})


@contextmanager
def connected(address: str) -> Iterator[None]:
    with pointed_at(address):
        with get_client(sync_client=True) as client:
            if client.api_healthcheck():
                raise UserError(
                    "The Prefect server in PREFECT_API_URL does not answer. Start it, or unset that variable."
                )
        try:
            yield
        finally:
            # Where an event loop is running, as in a notebook, these would return at once with nothing sent.
            with ThreadPoolExecutor(1) as thread:
                for worker in (APILogWorker, EventsWorker):
                    thread.submit(worker.drain_all, timeout=_SECONDS_TO_SETTLE)
