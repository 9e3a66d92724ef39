"""rlscale tells you what an RL run will reach before you pay for it.

The names in `__all__` are the public Python API. They load on first use, which keeps the command line quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlscale.api import export, init, load_study, plan, report, run, status
    from rlscale.components.errors import RlscaleError, UserError

__all__ = ["RlscaleError", "UserError", "export", "init", "load_study", "plan", "report", "run", "status"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rlscale' has no attribute '{name}'")
    return getattr(import_module("rlscale.components.errors" if name.endswith("Error") else "rlscale.api"), name)
