"""What follows the product: `activation(alpha * product + bias)`. The kernels fuse it; other paths call `finish`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# A prepared product: a function of x, the weight's packed tensors, the bias, the activation and alpha.
Product = Callable[..., Tensor]
Scales = tuple[Tensor, Tensor]  # of a float8 product: for the rows of x, and for those of the weight

# In the order of the enum in kernels/common.cuh.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int8 else dtype


def finish(product: Tensor, bias: Tensor | None, activation: str | None, alpha: float) -> Tensor:
    if alpha != 1:
        product = product * alpha
    if bias is not None:
        product = product + bias
    return ACTIVATIONS[activation](product)


def activation_gradient(activation: str, grad: Tensor, before: Tensor) -> Tensor:
    """The gradient at the activation's input `before`, from the gradient at its output."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, before, 0)
    if activation == "gelu":
        return torch.ops.aten.gelu_backward(grad, before)
    sigmoid = before.sigmoid()
    return grad * sigmoid * (1 + before * (1 - sigmoid))
