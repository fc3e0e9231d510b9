"""The slower path, for products that no kernel of ours does.

It expands one slab of the weight at a time and multiplies densely. Each slab gives whole output features, so a
result is rounded once. No dense copy outlives the call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from impl.dispatch import without_autocast
from impl.semi_structured.epilogue import finish, result_dtype

# A slab should stay in the CPU's cache. A GPU gains more from one large product, so there it only bounds memory.
_SLAB_ENTRIES = 1 << 20
_GPU_SLAB_BYTES = 1 << 29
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
    has_epilogue = bias is not None or activation is not None or alpha != 1
    working = _working_dtype(x, has_epilogue)
    x = x.reshape(len(out), x.shape[-1]).to(working)
    step = slab_rows(x.shape[1], working, x.device)
    with without_autocast(x.device):
        for start in range(0, features, step):
            stop = min(start + step, features)
            slab = slab_of(range(start, stop)).to(working).t()
            if working == y.dtype and x.is_cuda and not has_epilogue:
                torch.mm(x, slab, out=out[:, start:stop])
                continue
            product = x @ slab
            if not y.is_floating_point():
                product = product.long().int()  # wraps around, as the tensor cores do
            out[:, start:stop] = finish(product, None if bias is None else bias[start:stop], activation, alpha)
    return y


def slab_rows(columns: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many rows of this length are expanded at a time."""
    entries = _GPU_SLAB_BYTES // dtype.itemsize if device.type == "cuda" else _SLAB_ENTRIES
    return max(1, entries // max(1, columns) // _SLAB_MULTIPLE) * _SLAB_MULTIPLE


def _working_dtype(x: Tensor, has_epilogue: bool) -> torch.dtype:
    if x.dtype == torch.int8:
        return torch.float64  # exact for these sums, and CUDA has no general integer product
    if x.is_cuda and not has_epilogue and torch.cuda.get_device_capability(x.device) >= (8, 0):
        return x.dtype  # dense tensor cores already sum in float32
    return torch.promote_types(x.dtype, torch.float32)
