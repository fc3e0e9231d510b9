"""Batched COO @ dense. `broken` reads the (3, nnz) index matrix as if its strides were (nnz, 1),
but a coalesced tensor may equally hold it with strides (1, 3)."""

import torch

SOURCE = "pytorch/pytorch#33430"


def _make(name, read_indices):
    @torch.library.custom_op(f"seed_coo_bmm_index_strides::{name}", mutates_args=())
    def bmm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        a = a.double().coalesce() if not a.is_coalesced() else a
        batch, row, col = read_indices(a._indices())
        out = b.new_zeros(a.shape[0], a.shape[1], b.shape[2], dtype=torch.float64)
        out.index_put_((batch, row), a._values().double()[:, None] * b.double()[batch, col], accumulate=True)
        return out.to(b.dtype)

    bmm.register_fake(lambda a, b: b.new_empty(a.shape[0], a.shape[1], b.shape[2]))
    return bmm


broken = _make("broken", lambda indices: indices.as_strided(indices.shape, (indices.shape[1], 1)))
fixed = _make("fixed", lambda indices: indices)


def reference(a, b):
    if a.layout != torch.sparse_coo or a.dense_dim() or b.layout != torch.strided or a.dtype != b.dtype:
        raise ValueError("expected a non-hybrid COO tensor and a dense tensor of one dtype")
    if not b.isfinite().all():
        raise ValueError("the dense operand must be finite")
    return torch.bmm(a.double().to_dense(), b.double()).to(b.dtype)


def example():
    indices = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1], [0, 1, 2, 3, 0, 1, 2, 3], [1, 3, 0, 2, 2, 0, 3, 1]])
    return torch.sparse_coo_tensor(indices, torch.randn(8), (2, 4, 4)).coalesce(), torch.randn(2, 4, 4)


def prove(op):
    entries = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 0, 0], [1, 1, 0]])
    a = torch.sparse_coo_tensor(entries.t(), torch.arange(1.0, 5.0), (2, 2, 2), is_coalesced=True)
    b = torch.arange(1.0, 13.0).view(2, 2, 3)
    torch.testing.assert_close(op(a, b), reference(a, b))
