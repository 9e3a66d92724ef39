"""A loaded model, with the precision it computes in."""

import inspect
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from rlscale.components.config.schema import Precision
from rlscale.components.errors import UserError, first_line

# Where tests show that attention depends only on the mask and the position ids that we pass.
MASK_DRIVEN_MODELS = ("gemma", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3")


class Policy:
    def __init__(self, model: Any, precision: Precision = "float32") -> None:
        # Dropout stays off in training too, or sampler and trainer would be different policies.
        self.model = model.eval()
        self.precision = precision
        self.device: torch.device = next(model.parameters()).device
        self._arguments = set(inspect.signature(model.forward).parameters)
        # transformers renamed this during version 5.
        self.cache_name = "cache" if "cache" in self._arguments else "past_key_values"
        config = model.config
        self.mask_driven = config.model_type in MASK_DRIVEN_MODELS and not getattr(config, "sliding_window", None)

    @classmethod
    def load(cls, folder: Path, precision: Precision, device: torch.device) -> Self:
        """Weights are always float32; bfloat16 is applied to the arithmetic alone."""
        try:
            model, loading = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:
            raise UserError(
                f"Cannot load the weights in {folder} ({first_line(error)}). Download or save them again."
            ) from error
        if loading["missing_keys"]:
            raise UserError(
                f"The weights in {folder} lack {min(loading['missing_keys'])}, which would be left random. "
                "Use a complete causal language model."
            )
        for parameter in model.parameters():
            # A copy, since tensors mapped from a file are unaligned, and alignment changes rounding.
            parameter.data = parameter.data.to(device, copy=True)
        return cls(model.to(device), precision)

    def save(self, folder: Path, end_tokens: list[int]) -> None:
        self.model.generation_config = GenerationConfig(eos_token_id=end_tokens or None)
        self.model.save_pretrained(folder)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def forward(self, tokens: torch.Tensor, **options: Any) -> Any:
        """Options that this architecture does not take are left out."""
        return self.model(tokens, **{name: value for name, value in options.items() if name in self._arguments})

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)

    def padded(self, sequences: list[list[int]], *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Token ids and their mask. The mask comes from lengths, since the pad id may be an end token."""
        width = max(map(len, sequences))
        fill = [[0] * (width - len(sequence)) for sequence in sequences]
        rows = [pad + row if left else row + pad for row, pad in zip(sequences, fill, strict=True)]
        lengths = self.tensor([len(sequence) for sequence in sequences])
        mask = (torch.arange(width, device=self.device) < lengths[:, None]).long()
        return self.tensor(rows), mask.flip(1) if left else mask


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
