"""rlscale tells you what an RL run will reach before you pay for it.

The names in `__all__` are the public Python API. They load on first use, which keeps the command line quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlscale.api.backtest import backtest
    from rlscale.api.callback import ForecastCallback
    from rlscale.api.curves import compare, fit, passk
    from rlscale.api.grading import grade
    from rlscale.api.importing import import_logs
    from rlscale.api.planning import plan
    from rlscale.api.reading import read_log
    from rlscale.api.service import deploy, gc, sync
    from rlscale.api.studies import evaluate, export, init, load_study, report, run, status
    from rlscale.api.watching import watch
    from rlscale.components.core.errors import RlscaleError, UserError

__all__ = [
    "ForecastCallback",
    "RlscaleError",
    "UserError",
    "backtest",
    "compare",
    "deploy",
    "evaluate",
    "export",
    "fit",
    "gc",
    "grade",
    "import_logs",
    "init",
    "load_study",
    "passk",
    "plan",
    "read_log",
    "report",
    "run",
    "status",
    "sync",
    "watch",
]

_HOMES = {
    "components.core.errors": ("RlscaleError", "UserError"),
    "api.backtest": ("backtest",),
    "api.callback": ("ForecastCallback",),
    "api.curves": ("compare", "fit", "passk"),
    "api.grading": ("grade",),
    "api.importing": ("import_logs",),
    "api.planning": ("plan",),
    "api.reading": ("read_log",),
    "api.service": ("deploy", "gc", "sync"),
    "api.studies": ("evaluate", "export", "init", "load_study", "report", "run", "status"),
    "api.watching": ("watch",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"rlscale.{home}"), name)
    raise AttributeError(f"module 'rlscale' has no attribute '{name}'")
