"""Causal attention scores, with zeros above the diagonal. Tiles of 128 that lie wholly above it are skipped, and
`broken` never clears them, so it returns stale memory once there are more than 128 keys."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report
TILE = 128


def _make(name, allocate):
    @torch.library.custom_op(f"memory_skipped_causal_tiles::{name}", mutates_args=())
    def scores(q: Tensor, k: Tensor) -> Tensor:
        out = allocate(len(q), q.shape[1], k.shape[1], dtype=q.dtype)
        acc = torch.promote_types(q.dtype, torch.float64 if q.is_floating_point() else q.dtype)
        for row in range(0, q.shape[1], TILE):
            for col in range(0, min(row + 1, k.shape[1]), TILE):
                tile = q[:, row : row + TILE].to(acc) @ k[:, col : col + TILE].to(acc).mT
                out[:, row : row + TILE, col : col + TILE] = tile.tril(row - col)
        return out

    scores.register_fake(lambda q, k: q.new_empty(q.shape[0], q.shape[1], k.shape[1]))
    return scores


broken = _make("broken", torch.empty)
fixed = _make("fixed", torch.zeros)


def reference(q, k):
    return torch.bmm(q, k.mT).tril()


def example():
    return torch.randn(2, 16, 8), torch.randn(2, 16, 8)


def prove(op):
    args = torch.ones(1, 2, 2), torch.ones(1, 130, 2)
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # fills fresh memory with NaN
    try:
        actual = op(*args)
    finally:
        torch.set_deterministic_debug_mode(previous)
    torch.testing.assert_close(actual, reference(*args))
