"""Reverses each sequence of a packed batch, 128 tokens at a time. From the second tile on `broken` forgets where
the sequence starts, so it is wrong for a sequence that is longer than 128 and is not at the front."""

from itertools import pairwise

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report
TILE = 128


def _make(name, origin):
    @torch.library.custom_op(f"shape_later_sequence_second_tile::{name}", mutates_args=())
    def reverse(x: Tensor, cu_seqlens: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        for start, end in pairwise(cu_seqlens.tolist()):
            for done in range(0, end - start, TILE):
                count, source = min(TILE, end - start - done), origin(start, done)
                out[end - done - count : end - done] = x[source : source + count].flip(0)
        return out

    reverse.register_fake(lambda x, cu_seqlens: x.new_empty(x.shape))
    reverse.register_autograd(
        lambda ctx, grad: (reverse(grad, *ctx.saved_tensors), None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    return reverse


broken = _make("broken", lambda start, done: done or start)
fixed = _make("fixed", lambda start, done: start + done)


def reference(x, cu_seqlens):
    if x.dim() < 2 or not x.is_floating_point():
        raise ValueError("expected float tokens (total, ...)")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError("expected a vector of at least two integer offsets")
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != len(x) or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ValueError("offsets must rise from 0 to the number of tokens")
    return torch.cat([part.flip(0) for part in x.split(cu_seqlens.diff().tolist())])


def example():
    return torch.randn(32, 2, 4), torch.tensor([0, 7, 20, 32], dtype=torch.int32)


def prove(op):
    args = torch.arange(132.0)[:, None], torch.tensor([0, 2, 132])
    torch.testing.assert_close(op(*args), reference(*args))
