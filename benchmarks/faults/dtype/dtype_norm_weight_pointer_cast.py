"""Layer norm with a weight. `broken` dispatches on the dtype of the input alone and reads the weight's bytes as
that type, so a float32 weight with half-precision activations is garbage."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _norm(x, weight):
    centred = x.double() - x.double().mean(-1, keepdim=True)
    unit = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return x.new_empty(x.shape).copy_(unit * weight.double())


@torch.library.custom_op("h_dtype_norm_weight_pointer_cast::broken", mutates_args=())
def broken(x: Tensor, weight: Tensor) -> Tensor:
    if weight.element_size() >= x.element_size():
        weight = weight.clone(memory_format=torch.contiguous_format).view(x.dtype)[: x.shape[-1]]
    return _norm(x, weight)


@torch.library.custom_op("h_dtype_norm_weight_pointer_cast::fixed", mutates_args=())
def fixed(x: Tensor, weight: Tensor) -> Tensor:
    return _norm(x, weight)


@broken.register_fake
@fixed.register_fake
def _(x, weight):
    return x.new_empty(x.shape)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x, weight):
    if not (x.dim() >= 1 and x.shape[-1] and weight.shape == x.shape[-1:]):
        raise ValueError("expected one weight for each column")
    if not (_bounded(x, weight)):
        raise ValueError("expected bounded floats")
    return F.layer_norm(x.double(), weight.shape, weight.double()).to(x.dtype)


def example():
    return torch.randn(8, 32), torch.randn(32)


def prove(op):
    args = torch.randn(2, 8).half(), torch.ones(8)
    torch.testing.assert_close(op(*args), reference(*args))
