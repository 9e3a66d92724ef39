"""Where the work runs, and how it is cut to fit. None of it is part of an arm's identity."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rlscale.components.core.settings.fields import Count, OneOrMore, Positive, Settings, Whole, as_list, optional
from rlscale.components.core.settings.gpus import GpuName

# An attention mask grows with the square of a pack's tokens, so it serves only small packs.
MOST_MASKED_TOKENS, LONGEST_MASKED = 2048, 128
# Without one, attention sees a shared token once for each sequence. This bounds that, in multiples of a micro-batch.
MOST_UNFOLDED = 2
_OUR_SBATCH_FLAGS = ("job-name", "output", "error", "time", "nodes", "array", "wrap", "wait", "test-only", "clusters")


def logits_per_chunk(gpu_bytes: float | None) -> int:
    """Say how many logits to compute at a time: enough to keep a GPU busy, in about a twentieth of its memory."""
    return max(2**25, int((gpu_bytes or 0) / 256))


def _as_flags(value: Any) -> Any:
    if not isinstance(value, dict):
        return as_list(value)
    named = {f"--{name.lstrip('-').replace('_', '-')}": each for name, each in value.items() if each is not False}
    return [flag if each is True or each is None else f"{flag}={each}" for flag, each in named.items()]


def _in_capitals(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _plain_url(url: str) -> str:
    if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
        raise ValueError("must be like http://HOST:PORT, without credentials; put a key in VLLM_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


class Vllm(Settings):
    """These settings apply when [vLLM](hardware.md#vllm) does the sampling."""

    python: str | None = None
    """This Python has vLLM installed. By default it is rlscale's own."""
    urls: OneOrMore[Annotated[str, AfterValidator(_plain_url)]] | None = None
    """These servers, which you run yourself, are used. A key goes in `VLLM_API_KEY`."""
    gpus: Whole = 0
    """This many GPUs are set aside for sampling. With 0, each rank's device has a server too."""
    tensor_parallel: Count = 1
    """Each server spans this many of those GPUs."""
    memory_share: Annotated[Positive, Field(lt=1)] | None = None
    """A server takes this share of its GPU. By default that is 0.85 of a GPU of its own. On a rank's device it is what
    the trainer leaves if the server sleeps, and otherwise 0.3."""
    weights_folder: str | None = None
    """With `urls`, weights are written to this folder, which those servers must see too. By default it is a temporary
    one."""
    arguments: list[str] = []
    """These flags are passed to each server."""
    tolerance: Positive | None = None
    """The run stops if the sampler's log-probabilities differ from the trainer's by more than this on average. By
    default it is 0.001, or 0.1 in bfloat16."""
    transfer: Literal["auto", "disk"] = "auto"
    """With `disk`, new weights always reach the servers through files."""
    sleep: bool = True
    """If this is true, a server on a rank's device frees its memory during updates, unless the recipe has
    `staleness`."""

    @property
    def shares_devices(self) -> bool:
        return not (self.gpus or self.urls)

    def sleeps(self, staleness: int) -> bool:
        """Say whether the servers give their memory back during an update, which they can if they are idle then."""
        return self.sleep and self.shares_devices and not staleness

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpus % self.tensor_parallel or self.tensor_parallel > max(self.gpus, 1):
            raise ValueError("gpus must be a multiple of tensor_parallel")
        if self.urls and (self.python or self.gpus):
            raise ValueError("give urls for servers that are running, or python and gpus to start some, but not both")
        return self


def slurm_seconds(time: str) -> float:
    """Read a time as Slurm writes it: minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(each) for each in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _slurm_time(time: str) -> str:
    if not re.fullmatch(r"([0-9]{1,9}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}", time) or not slurm_seconds(time):
        raise ValueError("must be a time above 0 as Slurm takes it, such as 90 (minutes), 04:00:00 or 2-00:00:00")
    return time


def _sbatch_flag(flag: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", flag):
        raise ValueError("must be a long flag of sbatch with its value, as in --mem=64G")
    # sbatch takes any beginning of a flag's name.
    name = flag[2:].partition("=")[0]
    if name not in ("wait-all-nodes", "time-min") and any(each.startswith(name) for each in _OUR_SBATCH_FLAGS):
        raise ValueError(f"rlscale decides --{name} itself; remove it, and use hardware.slurm.time or hardware.nodes")
    return flag


class Slurm(Settings):
    """These settings apply when the launcher is [Slurm](own-trainer.md#slurm)."""

    partition: str | None = None
    """Jobs go to this partition. By default it is the cluster's."""
    account: str | None = None
    """Jobs are charged to this account."""
    time: Annotated[str, AfterValidator(_slurm_time)] | None = None
    """No job runs for longer than this, as in `04:00:00`. An arm that needs more gets another job."""
    setup: Annotated[list[str], BeforeValidator(as_list)] = []
    """These lines of bash run first on the node, as in `module load cuda`."""
    options: Annotated[list[Annotated[str, AfterValidator(_sbatch_flag)]], BeforeValidator(_as_flags)] = []
    """These flags are passed to sbatch, as in `[--mem=64G, --qos=high]` or `{mem: 64G}`."""


class Hardware(Settings):
    """These settings say [where the work runs](hardware.md). Changing them never starts a new arm."""

    ranks: OneOrMore[Annotated[Count, Field(le=4096)]] = [1]
    """There are this many trainer processes in all, one for each GPU. A list gives a number for each tier, and its last
    holds for any further tiers."""
    nodes: Count = 1
    """The ranks are spread over this many machines."""
    launcher: Literal["local", "ray", "slurm"] = "local"
    """[`slurm`](own-trainer.md#slurm) and [`ray`](operating.md#ray) use a cluster, and `local` this machine."""
    slurm: Slurm = optional(Slurm())
    """This sets up Slurm's jobs."""
    work_folder: str | None = optional(None)
    """Your own trainers save under this folder, which every node must see. By default it is in the study's store, or
    for a store on S3, in `RLSCALE_HOME`."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`gpu` or `cpu` insists on that device. `auto` says so if there is a GPU that torch cannot use."""
    parallel_arms: Count = 1
    """This many arms train at once. Each claims its GPUs, also against other studies, and waits if too few are free.
    Small arms [share one](hardware.md#several-arms-at-once)."""
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    """`auto` is `vllm` if that is installed beside a GPU or is set up under `vllm`, and otherwise `builtin`."""
    vllm: Vllm = Vllm()
    """This sets up vLLM."""
    micro_batch_tokens: Count | None = None
    """One forward and backward pass takes this many tokens. If it is left out, it is [chosen to
    fit](hardware.md#memory)."""
    sampling_batch: Count = 128
    """The built-in sampler generates this many samples together."""
    activation_checkpointing: bool | None = None
    """This saves memory by computing each layer again in the backward pass. If it is left out, it is chosen to fit."""
    gpu: Annotated[GpuName | None, BeforeValidator(_in_capitals)] = optional(None)
    """The study is [planned](planning.md) for this GPU, on any machine: `A100` (80 GB), `L40S`, `H20`, `H100`, `H200`,
    `B200`, `GB200` or `MI300X`."""
    device_memory_gb: Positive | None = None
    """Each device is taken to have this much memory, in place of this machine's or that of `gpu`."""
    grace_seconds: Positive = 600.0
    """When it is told to stop, a run may take this long to [store its last step](operating.md#preemption)."""

    def devices_at(self, tier: int) -> int:
        """Count the devices that one arm holds in a tier."""
        return self.ranks[min(tier, len(self.ranks)) - 1] + self.vllm.gpus

    def for_tier(self, tier: int) -> "Hardware":
        """Return the settings for one tier, counted from 1."""
        return self.model_copy(update={"ranks": [self.ranks[min(tier, len(self.ranks)) - 1]]})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(ranks % self.nodes for ranks in self.ranks):
            raise ValueError("ranks is the total over all nodes, so it must be a multiple of nodes")
        if self.launcher == "slurm" and self.nodes > 1 and self.vllm.gpus:
            raise ValueError("on several Slurm nodes, vLLM shares the ranks' GPUs; remove vllm.gpus, or use vllm.urls")
        if self.vllm.urls and self.parallel_arms > 1:
            raise ValueError("parallel arms would overwrite each other's weights on the servers in vllm.urls")
        return self
