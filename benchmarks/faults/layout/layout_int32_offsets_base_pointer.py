"""Running sum within each sequence of a packed batch. `broken` widens int32 offsets by reading their storage from
its start, so it is wrong when cu_seqlens is both int32 and a slice of a longer buffer."""

from itertools import pairwise

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _from_storage(cu_seqlens):
    if cu_seqlens.dtype == torch.int64:
        return cu_seqlens
    return cu_seqlens.as_strided(cu_seqlens.shape, cu_seqlens.stride(), 0).long()


def _make(name, widen):
    @torch.library.custom_op(f"layout_int32_offsets_base_pointer::{name}", mutates_args=())
    def scan(x: Tensor, cu_seqlens: Tensor) -> Tensor:
        out = x.new_zeros(x.shape)
        for start, end in pairwise(widen(cu_seqlens).clamp(0, len(x)).tolist()):
            run = x[start:end].to(torch.promote_types(x.dtype, torch.float32))
            for level in range(len(run).bit_length()):
                run = torch.cat([run[: 2**level], run[2**level :] + run[: -(2**level)]])
            out[start:end] = run
        return out

    scan.register_fake(lambda x, cu_seqlens: x.new_empty(x.shape))
    return scan


broken = _make("broken", _from_storage)
fixed = _make("fixed", torch.Tensor.long)


def reference(x, cu_seqlens):
    if x.dim() != 2:
        raise ValueError("expected tokens (total, width)")
    if not x.is_floating_point() or not (x.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError("expected a vector of at least two integer offsets")
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != len(x) or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ValueError("offsets must rise from 0 to the number of tokens")
    return torch.cat([part.cumsum(0) for part in x.double().split(cu_seqlens.diff().tolist())]).to(x.dtype)


def example():
    return torch.randn(20, 8), torch.tensor([0, 6, 9, 20])


def prove(op):
    args = torch.ones(5, 2), torch.tensor([0, 0, 2, 5], dtype=torch.int32)[1:]
    torch.testing.assert_close(op(*args), reference(*args))
