"""Where the work runs, and how it is cut to fit. None of it is part of an arm's identity."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlscale.components.core.settings.fields import Count, OneOrMore, Positive, Settings, Whole

# Logits are computed this many at a time, so that a large vocabulary does not fill the device.
LOGITS_PER_CHUNK = 2**25


def _plain_url(url: str) -> str:
    if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
        raise ValueError("must be like http://HOST:PORT, without credentials; put a key in VLLM_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


class Vllm(Settings):
    python: str | None = None
    urls: OneOrMore[Annotated[str, AfterValidator(_plain_url)]] | None = None
    gpus: Whole = 0
    tensor_parallel: Count = 1
    memory_share: Annotated[Positive, Field(lt=1)] | None = None
    host: str = "127.0.0.1"
    weights_folder: str | None = None
    arguments: list[str] = []
    tolerance: Positive | None = None

    @property
    def servers(self) -> int:
        return max(1, self.gpus // self.tensor_parallel)

    @property
    def memory_fraction(self) -> float:
        return self.memory_share or (0.85 if self.gpus else 0.3)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpus % self.tensor_parallel or self.tensor_parallel > max(self.gpus, 1):
            raise ValueError("gpus must be a multiple of tensor_parallel")
        if self.urls and (self.python or self.gpus):
            raise ValueError("give urls for servers that are running, or python and gpus to start some, but not both")
        return self


class Hardware(Settings):
    ranks: OneOrMore[Annotated[Count, Field(le=4096)]] = [1]
    """The number of ranks for each tier. The last entry holds for any further tiers."""
    nodes: Count = 1
    launcher: Literal["local", "ray"] = "local"
    device: Literal["auto", "gpu", "cpu"] = "auto"
    parallel_arms: Count = 1
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    vllm: Vllm = Vllm()
    micro_batch_tokens: Count = 2048
    sampling_batch: Count = 128
    activation_checkpointing: bool = False
    device_memory_gb: Positive | None = None

    def for_tier(self, tier: int) -> "Hardware":
        """Return the settings for one tier, counted from 1."""
        return self.model_copy(update={"ranks": [self.ranks[min(tier, len(self.ranks)) - 1]]})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(ranks % self.nodes for ranks in self.ranks):
            raise ValueError("ranks is the total over all nodes, so it must be a multiple of nodes")
        if self.vllm.urls and self.parallel_arms > 1:
            raise ValueError("parallel arms would overwrite each other's weights on the servers in vllm.urls")
        return self
