"""rlscale tells you what an RL run will reach before you pay for it.

The names in `__all__` are the public Python API. They load on first use, which keeps the command line quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlscale.api.curves import backtest, compare, fit, passk
    from rlscale.api.grading import grade
    from rlscale.api.service import deploy, gc, sync
    from rlscale.api.studies import export, init, load_study, plan, report, run, status
    from rlscale.components.core.errors import RlscaleError, UserError

__all__ = [
    "RlscaleError",
    "UserError",
    "backtest",
    "compare",
    "deploy",
    "export",
    "fit",
    "gc",
    "grade",
    "init",
    "load_study",
    "passk",
    "plan",
    "report",
    "run",
    "status",
    "sync",
]

_HOMES = ("components.core.errors", "api.studies", "api.curves", "api.grading", "api.service")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rlscale' has no attribute '{name}'")
    modules = (import_module(f"rlscale.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
