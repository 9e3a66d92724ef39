"""Which engine samples."""

import sys
from importlib.util import find_spec
from pathlib import Path

from rlscale.components.config.hardware import Hardware
from rlscale.components.errors import UserError
from rlscale.components.processes.devices import visible_gpus


def uses_vllm(hardware: Hardware) -> bool:
    if hardware.sampler != "auto":
        return hardware.sampler == "vllm"
    vllm = hardware.vllm
    return bool(vllm.urls or vllm.python or vllm.gpus or (find_spec("vllm") and visible_gpus()))


def vllm_python(hardware: Hardware) -> str:
    python = hardware.vllm.python
    if python and not Path(python).expanduser().is_file():
        raise UserError(f"There is no file {python}. Set hardware.vllm.python to the Python that has vLLM.")
    if not python and not find_spec("vllm"):
        raise UserError(
            'vLLM is not installed here. Install it with `pip install ".[vllm]"`, set hardware.vllm.python to '
            "another environment's Python, or set hardware.sampler to builtin."
        )
    # Not resolved: a virtual environment is known by the link.
    return str(Path(python).expanduser().absolute()) if python else sys.executable
