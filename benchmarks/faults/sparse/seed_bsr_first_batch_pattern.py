"""Batched dense -> BSR (crow_indices, col_indices, values); all matrices must hold equally many non-zero blocks.
`broken` finds the blocks of the first matrix and reuses that pattern for the whole batch."""

import torch

SOURCE = "pytorch/pytorch#83085"


def _make(name, pattern):
    @torch.library.custom_op(f"seed_bsr_first_batch_pattern::{name}", mutates_args=())
    def to_bsr(x: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        batch, rows, cols = x.shape[0], x.shape[1] // block, x.shape[2] // block
        tiles = x.reshape(batch, rows, block, cols, block).transpose(2, 3)
        mask = pattern(tiles.ne(0).flatten(3).any(3))
        crow = torch.nn.functional.pad(mask.sum(2).cumsum(1), (1, 0))
        nnz = int(crow[0, -1])
        col = mask.nonzero()[:, 2].reshape(batch, nnz)
        values = tiles[mask].reshape(batch, nnz, block, block)
        return tuple(t.clone(memory_format=torch.contiguous_format) for t in (crow, col, values))

    @to_bsr.register_fake
    def _(x, block):
        batch, nnz = x.shape[0], torch.library.get_ctx().new_dynamic_size()
        crow = x.new_empty(batch, x.shape[1] // block + 1, dtype=torch.int64)
        return crow, crow.new_empty(batch, nnz), x.new_empty(batch, nnz, block, block)

    to_bsr.register_autograd(  # a format conversion: nothing flows back
        lambda ctx, *grads: (None, None), setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(*output)
    )
    return to_bsr


broken = _make("broken", lambda mask: mask[:1].expand_as(mask))
fixed = _make("fixed", lambda mask: mask)


def reference(x, block):
    if x.dim() != 3 or x.numel() == 0 or block < 1 or x.shape[1] % block or x.shape[2] % block:
        raise ValueError("expected a non-empty batch of matrices that the block size divides")
    parts = [matrix.detach().contiguous().to_sparse_bsr((block, block)) for matrix in x]
    if len({part._nnz() for part in parts}) != 1:
        raise ValueError("every matrix must have the same number of non-zero blocks")
    fields = [(part.crow_indices(), part.col_indices(), part.values()) for part in parts]
    return tuple(torch.stack(field) for field in zip(*fields))


def example():
    return torch.randn(2, 4, 4), 2


def prove(op):
    x = torch.zeros(2, 4, 4)
    x[0, :2, :2], x[1, 2:, 2:] = 1.0, 2.0
    torch.testing.assert_close(op(x, 2), reference(x, 2))
