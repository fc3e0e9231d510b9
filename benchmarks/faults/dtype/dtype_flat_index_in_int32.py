"""Turns coordinates into int64 row-major positions. `broken` works in the coordinates' dtype and widens at the
end, so int32 coordinates wrap in a grid of more than 2**31 cells."""

import math

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, working_dtype):
    @torch.library.custom_op(f"dtype_flat_index_in_int32::{name}", mutates_args=())
    def ravel(coords: Tensor, sizes: list[int]) -> Tensor:
        flat = coords.new_zeros(len(coords), dtype=working_dtype(coords))
        for column, size in zip(coords.unbind(1), sizes):
            flat = flat * size + column
        return flat.long()

    ravel.register_fake(lambda coords, sizes: coords.new_empty(coords.shape[0], dtype=torch.int64))
    return ravel


broken = _make("broken", lambda coords: coords.dtype)
fixed = _make("fixed", lambda coords: torch.int64)


def reference(coords, sizes):
    if coords.dim() != 2 or coords.shape[1] != len(sizes) or coords.dtype not in (torch.int32, torch.int64):
        raise ValueError("expected integer coordinates (points, len(sizes))")
    if not sizes or not all(0 < n < 2**31 for n in sizes) or math.prod(sizes) >= 2**62:
        raise ValueError("expected positive 32-bit sizes whose product fits int64")
    if ((coords < 0) | (coords >= torch.tensor(sizes))).any():
        raise ValueError("coordinate out of range")
    return (coords.long() * torch.tensor([math.prod(sizes[i + 1 :]) for i in range(len(sizes))])).sum(1)


def example():
    sizes = (40, 300, 400, 100)
    return torch.stack([torch.randint(n, (12,)) for n in sizes], 1), sizes


def prove(op):
    args = torch.tensor([[199, 0, 0, 1]], dtype=torch.int32), (200, 300, 400, 100)
    torch.testing.assert_close(op(*args), reference(*args))
