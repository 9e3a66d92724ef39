"""Holding an arm's lease for as long as a block of work runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlscale.components.storage.arms import LEASE_SECONDS, ArmHistory, LeaseLost
from rlscale.components.storage.backend import StoreUnavailable


@contextmanager
def hold_lease(history: ArmHistory) -> Iterator[str]:
    token = history.acquire()
    done = threading.Event()

    def keep_renewing() -> None:
        with suppress(LeaseLost):
            while not done.wait(LEASE_SECONDS / 10):
                # A failed renewal is tried again; it is the commit that enforces the lease.
                with suppress(OSError, StoreUnavailable):
                    history.renew(token)

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield token
    finally:
        done.set()
        renewer.join()
        with suppress(LeaseLost, OSError, StoreUnavailable):
            history.release(token)
