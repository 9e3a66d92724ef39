"""Linear layers for the few rows of a decoding step, on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from rlscale.components.models.policy import Policy

# Over most of this range MKL is faster with the weights on the left, on both an EPYC and a Xeon.
_FASTER_ROWS = range(2, 49)


def _weights_first(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, layer.in_features)
    if len(rows) not in _FASTER_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    product = (layer.weight @ rows.contiguous().T).T.contiguous()
    outputs = product if layer.bias is None else product + layer.bias
    return outputs.view(*inputs.shape[:-1], layer.out_features)


@contextmanager
def tuned_for_few_rows(policy: Policy) -> Iterator[None]:
    applies = policy.device.type == "cpu" and policy.precision == "float32"
    modules = policy.model.modules() if applies else ()
    # A subclass, or a layer with a `forward` of its own, may do more than multiply.
    layers = [each for each in modules if type(each) is torch.nn.Linear and "forward" not in vars(each)]
    for layer in layers:
        layer.forward = partial(_weights_first, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
