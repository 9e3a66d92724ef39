"""The GPUs that a study can be planned for, with the figures on their makers' data sheets."""

from dataclasses import dataclass
from typing import Literal

GpuName = Literal["A100", "L40S", "H20", "H100", "H200", "B200", "GB200", "MI300X"]


@dataclass(frozen=True)
class Gpu:
    flops_a_second: float
    """Its peak in bfloat16, without sparsity."""
    bytes_a_second: float
    memory_bytes: float


GPUS: dict[GpuName, Gpu] = {
    "A100": Gpu(312e12, 2.04e12, 80e9),
    "L40S": Gpu(362e12, 0.864e12, 48e9),
    "H20": Gpu(148e12, 4.0e12, 96e9),
    "H100": Gpu(989e12, 3.35e12, 80e9),
    "H200": Gpu(989e12, 4.8e12, 141e9),
    "B200": Gpu(2250e12, 7.7e12, 180e9),
    "GB200": Gpu(2500e12, 8.0e12, 186e9),
    "MI300X": Gpu(1307e12, 5.3e12, 192e9),
}
