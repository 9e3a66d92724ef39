"""A run's log in Prefect, without the lines of Prefect's own that bury or contradict ours."""

import logging
from contextlib import suppress

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

from rlscale.components.core.errors import RlscaleError

_SIGNALLED = ("aborted by a termination signal", "aborted by an interrupt signal")


def log_to_prefect(message: str) -> None:
    """Add a message to the log of the flow or task that is running, if there is one."""
    with suppress(MissingContextError):
        get_run_logger().info("%s", message)


def keep_log_plain() -> None:
    """Filter what Prefect's engine logs about our flows and tasks. Those of the user's own are left as they are."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_is_worth_reading)


def _is_worth_reading(record: logging.LogRecord) -> bool:
    if not str(getattr(record, "flow_name", "")).startswith("rlscale-"):
        return True
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, RlscaleError):
        # Its message has the cause and the fix, and a traceback would only hide them.
        record.msg, record.args, record.exc_info = "%s", (str(error),), None
    if record.name != "prefect.task_runs":
        return True
    message = record.getMessage()
    # A task ends by a signal when its run is cancelled, which is no crash. The flow says how it ended.
    return not (message.startswith("Finished in state Completed") or any(each in message for each in _SIGNALLED))
