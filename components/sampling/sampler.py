"""The interface of a sampler, and the choice between vLLM and the built-in one."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import FinishReason
from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.system.devices import visible_gpus

# vLLM refuses a higher temperature, and puts another in place of a lower one.
_COLDEST, _HOTTEST = 0.01, 2.0


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seeds: list[int]
    """A seed for each sample wanted. A sample's randomness comes from its seed alone."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token. It applies before `top_p`, and both after the temperature, as in vLLM."""


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """The end token is included, so that the model is trained to stop too."""
    logprobs: list[float]
    """Each token's log-probability, after the temperature."""
    finish_reason: FinishReason
    weights_version: int


OnSample = Callable[[int, int, Sample], None]
"""Called as soon as a sample ends, with its request's position and its own."""


class Turns(Protocol):
    """Samples for episodes that each ask from a thread of their own, whenever they are ready."""

    def sample(self, episode: int, request: Request, max_new_tokens: int) -> Sample:
        """Wait for one sample. An episode's prompt must extend its last prompt and sample, which stay cached."""

    def forget(self, episode: int) -> None:
        """Free an episode's cache."""

    def work(self) -> None:
        """Do a little of the sampling, or wait a moment. The thread that opened this must keep calling it."""


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], *, max_new_tokens: int, temperature: float, on_sample: OnSample | None = None
    ) -> list[list[Sample]]:
        """Return a list of samples for each request. A temperature of 0 is greedy."""

    def turns(self, episodes: int, temperature: float) -> AbstractContextManager[Turns]:
        """Begin sampling turns for about this many episodes at a time."""


class Engine(Protocol):
    """A sampler, and the means to keep its weights equal to the trainer's."""

    is_remote: bool
    """Whether it has devices of its own. If so only the leader samples, and otherwise each rank samples its share."""
    samples_during_updates: bool
    own_devices: int
    """How many devices it uses beside the trainer's."""

    @property
    def sampler(self) -> Sampler: ...

    def release_memory(self) -> None:
        """Free what memory it can for an update. It samples again only after the next `sync`."""

    def sync(self, version: int) -> float | None:
        """Give the sampler the trainer's weights. Every rank must call this.

        Returns the mean gap between their log-probabilities afterwards, or None where there cannot be one.
        """


def uses_vllm(hardware: Hardware) -> bool:
    if hardware.sampler != "auto":
        return hardware.sampler == "vllm"
    vllm = hardware.vllm
    return bool(vllm.urls or vllm.python or vllm.gpus or (find_spec("vllm") and visible_gpus()))


def require_vllm_settings(arm: Arm, hardware: Hardware) -> None:
    """Refuse settings that vLLM's servers would not follow."""
    temperatures = {f"recipe '{arm.recipe.name}'": arm.recipe.temperature}
    temperatures |= {f"suite '{suite.name}'": suite.temperature for suite in arm.suites if suite.temperature}
    for owner, temperature in temperatures.items():
        if not _COLDEST <= temperature <= _HOTTEST:
            raise UserError(
                f"The temperature of {owner} is {temperature:g}, but vLLM samples only from {_COLDEST:g} to "
                f"{_HOTTEST:g}, or greedily in a suite with 0. Change it, or set hardware.sampler to builtin."
            )


def require_vllm(hardware: Hardware) -> None:
    """Refuse a run that would start vLLM on this machine, and cannot."""
    if uses_vllm(hardware) and not hardware.vllm.urls and hardware.launcher == "local":
        vllm_python(hardware)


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
