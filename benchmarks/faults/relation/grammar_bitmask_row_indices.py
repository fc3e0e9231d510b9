"""Applies a grammar's bitmask in place: for each r in indices, logits[r, t] becomes -inf where bit t of bitmask[r] is
0. `broken` reads the mask row at the position in indices instead of r, the same only for indices 0, 1, 2, ..."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTS = (torch.int32, torch.int64)
INF = float("inf")


def _kernel(logits, bitmask, indices, bug):
    assert logits.dtype in FLOATS and bitmask.dtype == torch.int32 and indices.dtype in INTS, "unsupported dtype"
    assert logits.dim() == 2 and indices.dim() == 1, "bad ranks"
    B, V = logits.shape
    assert bitmask.shape == (B, (V + 31) // 32), "want one mask row for each row, 32 tokens a word"
    assert all(s or n < 2 for s, n in zip(logits.stride(), logits.shape)) or not logits.numel(), "logits overlap"
    rows = indices.long()
    assert ((rows >= 0) & (rows < B)).all() and len(rows.unique()) == len(rows), "indices must be distinct and in range"
    words, lanes = bitmask[: len(rows)] if bug else bitmask[rows], torch.ones(32, dtype=torch.int64) << torch.arange(32)
    for j in range(0, V, 4096):
        tile = logits[rows, j : j + 4096]
        banned = (~words[:, j // 32 : j // 32 + 128, None].long() & lanes).flatten(1)[:, : tile.shape[1]] != 0
        logits[rows, j : j + 4096] = tile.masked_fill(banned, -INF)


@torch.library.custom_op("b3_grammar_bitmask_row_indices::broken", mutates_args=("logits",))
def broken(logits: Tensor, bitmask: Tensor, indices: Tensor) -> None:
    return _kernel(logits, bitmask, indices, bug=True)


@torch.library.custom_op("b3_grammar_bitmask_row_indices::fixed", mutates_args=("logits",))
def fixed(logits: Tensor, bitmask: Tensor, indices: Tensor) -> None:
    return _kernel(logits, bitmask, indices, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, bitmask, indices):
    return None


def reference(logits, bitmask, indices):
    t, rows = torch.arange(logits.shape[1]), indices.long()
    logits[rows] = torch.where((bitmask[rows][:, t // 32] >> (t % 32)) & 1 == 1, logits[rows], -INF)


def example(rows=(0, 1, 2, 3)):
    return (
        torch.randn(8, 1000).half(),
        torch.randint(-(2**31), 2**31, (8, 32), dtype=torch.int32),
        torch.tensor(rows).int(),
    )


def prove(op):
    args = example((0, 2, 3, 6))
    want = [a.clone() if isinstance(a, Tensor) else a for a in args]
    torch.testing.assert_close((op(*args), list(args)), (reference(*want), want), atol=0, rtol=0)
