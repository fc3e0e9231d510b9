"""Sorts each row with a bitonic network and returns values and columns; like torch.sort, it is not stable. `broken`
pads a row to a power of two with +inf in either direction, so a descending sort of any other width returns padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x):
    _floats(x)
    _require(x.dim() == 2 and x.shape[1] > 0 and x.isfinite().all(), "expected non-empty finite rows")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_shape_bitonic_padding_direction::{name}", mutates_args=())
    def sort(x: Tensor, descending: bool = False) -> tuple[Tensor, Tensor]:
        _check(x)
        width = x.shape[1]
        size = 1 << (width - 1).bit_length()
        keys = F.pad(x, (0, size - width), value=-torch.inf if descending and not faulty else torch.inf)
        lane = torch.arange(size)
        index = lane.repeat(len(x), 1)
        for stage in range(1, size.bit_length()):
            for bit in reversed(range(stage)):
                partner = lane ^ (1 << bit)
                wants_less = ((lane < partner) == ((lane >> stage) % 2 == 0)) != descending
                other = keys[:, partner]
                swap = torch.where(wants_less, other < keys, other > keys)
                keys, index = torch.where(swap, other, keys), torch.where(swap, index[:, partner], index)
        return x.new_empty(x.shape).copy_(keys[:, :width]), index.new_empty(x.shape).copy_(index[:, :width])

    sort.register_fake(lambda x, descending=False: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)))
    return sort


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, descending=False):
    _check(x)
    return tuple(x.sort(dim=1, descending=descending))


def example():
    return torch.randn(4, 16), False


def prove(op):
    x = torch.tensor([[2.0, 5.0, 1.0]])
    torch.testing.assert_close(op(x, True), reference(x, True))
