"""Linear layer that repacks its weight before the product. `broken` keeps the last packed weight, keyed on
address, shape, strides and dtype, so it goes on using old values after the weight is updated in place."""

import torch
from torch import Tensor

SOURCE = "sgl-project/sglang#30247"

_last = {}


def _pack(weight):
    return weight.t().to(torch.float64, copy=True)


def _linear(x, packed):
    return x.new_empty((*x.shape[:-1], packed.shape[1])).copy_(x.double() @ packed)


@torch.library.custom_op("a_pointer_keyed_weight::broken", mutates_args=())
def broken(x: Tensor, weight: Tensor) -> Tensor:
    key = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
    if _last.get("key") != key:
        # Holding the storage stops another tensor from being given the same address.
        _last.update(key=key, storage=weight.untyped_storage(), packed=_pack(weight))
    return _linear(x, _last["packed"])


@torch.library.custom_op("a_pointer_keyed_weight::fixed", mutates_args=())
def fixed(x: Tensor, weight: Tensor) -> Tensor:
    return _linear(x, _pack(weight))


@broken.register_fake
@fixed.register_fake
def _(x, weight):
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def reference(x, weight):
    if x.dim() < 1 or weight.dim() != 2 or x.dtype != weight.dtype or not x.is_floating_point():
        raise ValueError("expected float rows and a weight matrix of the same dtype")
    if (x.double().abs() > 1e6).any() or (weight.double().abs() > 1e6).any():
        raise ValueError("magnitudes above 1e6 make the sum depend on its order")
    return (x.double() @ weight.double().t()).to(x.dtype)


def example():
    return torch.randn(8, 16), torch.randn(32, 16)


def prove(op):
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    op(x, weight)
    weight.mul_(2)
    torch.testing.assert_close(op(x, weight), reference(x, weight))
