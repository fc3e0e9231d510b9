"""The slower path, for products that sparse tensor cores cannot do.

It expands one slab of the weight at a time and multiplies densely. Each slab gives whole output features, so a
result is rounded once, and a large weight is never dense all at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from impl.semi_structured.epilogue import finish, result_dtype

_SLAB_ENTRIES = 1 << 22
_SLAB_MULTIPLE = 128  # back ends unpack from multiples of this


def linear(
    x: Tensor,
    slab_of: Callable[[range], Tensor],
    features: int,
    bias: Tensor | None,
    activation: str | None,
    alpha: float,
) -> Tensor:
    """`slab_of` gives those rows of the dense (features, K) weight."""
    y = x.new_empty((*x.shape[:-1], features), dtype=result_dtype(x.dtype))
    if y.numel() == 0:
        return y
    out = y.view(-1, features)
    working = _working_dtype(x, plain=bias is None and activation is None and alpha == 1)
    x = x.reshape(len(out), x.shape[-1]).to(working)
    step = max(1, _SLAB_ENTRIES // max(1, x.shape[1]) // _SLAB_MULTIPLE) * _SLAB_MULTIPLE
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        for start in range(0, features, step):
            stop = min(start + step, features)
            product = x @ slab_of(range(start, stop)).to(working).t()
            if not y.is_floating_point():
                product = product.long().int()  # wraps around, as the tensor cores do
            out[:, start:stop] = finish(product, None if bias is None else bias[start:stop], activation, alpha)
    return y


def _working_dtype(x: Tensor, plain: bool) -> torch.dtype:
    if x.dtype == torch.int8:
        return torch.float64  # exact for these sums, and CUDA has no general integer product
    if x.is_cuda and plain and torch.cuda.get_device_capability(x.device) >= (8, 0):
        return x.dtype  # dense tensor cores already sum in float32
    return torch.promote_types(x.dtype, torch.float32)
