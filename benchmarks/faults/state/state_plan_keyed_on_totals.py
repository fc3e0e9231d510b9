"""Subtracts from each token the first token of its sequence, through a cached gather plan. `broken` keys the plan on
the numbers of sequences and tokens, so a later batch with the same totals gets the earlier boundaries."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, key_of):
    last = {}

    @torch.library.custom_op(f"state_plan_keyed_on_totals::{name}", mutates_args=())
    def rebase(x: Tensor, cu_seqlens: Tensor) -> Tensor:
        key = key_of(cu_seqlens.tolist())
        if last.get("key") != key:
            last.update(key=key, plan=cu_seqlens[:-1].long().repeat_interleave(cu_seqlens.diff().long()))
        return x.new_empty(x.shape).copy_(x - x[last["plan"]])

    rebase.register_fake(lambda x, cu_seqlens: x.new_empty(x.shape))
    return rebase


broken = _make("broken", lambda offsets: (len(offsets), offsets[-1]))
fixed = _make("fixed", tuple)


def reference(x, cu_seqlens):
    if x.dim() != 2 or not x.is_floating_point():
        raise ValueError("expected float tokens (total, width)")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError("expected a vector of at least two integer offsets")
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != len(x) or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ValueError("offsets must rise from 0 to the number of tokens")
    return torch.cat([part - part[:1] for part in x.split(cu_seqlens.diff().tolist())])


def example():
    return torch.randn(24, 8), torch.tensor([0, 4, 15, 24], dtype=torch.int32)


def prove(op):
    x = torch.arange(5.0)[:, None]
    for cu_seqlens in (torch.tensor([0, 2, 5]), torch.tensor([0, 3, 5])):
        torch.testing.assert_close(op(x, cu_seqlens), reference(x, cu_seqlens))
