"""Turns sequence lengths into int32 offsets. The fake of `broken` inherits the dtype of the lengths, which is right
only when they are int32 as well."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("h_fake_offsets_index_dtype::broken", mutates_args=())
def broken(lengths: Tensor) -> Tensor:
    out = lengths.new_zeros(len(lengths) + 1, dtype=torch.int32)
    out[1:] = lengths.cumsum(0)
    return out


@broken.register_fake
def _(lengths):
    return lengths.new_empty(lengths.shape[0] + 1)


@torch.library.custom_op("h_fake_offsets_index_dtype::fixed", mutates_args=())
def fixed(lengths: Tensor) -> Tensor:
    out = lengths.new_zeros(len(lengths) + 1, dtype=torch.int32)
    out[1:] = lengths.cumsum(0)
    return out


@fixed.register_fake
def _(lengths):
    return lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32)


def reference(lengths):
    if not (lengths.dim() == 1 and lengths.dtype in (torch.int32, torch.int64)):
        raise ValueError("expected a vector of integer lengths")
    if not ((lengths >= 0).all() and lengths.double().sum() < 2**31):
        raise ValueError("expected lengths whose total fits int32")
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def example():
    return (torch.tensor([3, 5, 2, 7], dtype=torch.int32),)


def prove(op):
    torch.library.opcheck(op, (torch.tensor([1, 2]),), test_utils="test_faketensor")
