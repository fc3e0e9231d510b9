"""Keeps the elements of a dense matrix at the positions a CSR pattern stores, whatever values it stores there.
`broken` takes the positions from the densified pattern, which loses stored zeros."""

import torch

SOURCE = "pytorch/pytorch#107381"


def _stored_positions(pattern):
    keep = torch.zeros(pattern.shape, dtype=torch.bool)
    keep[torch.repeat_interleave(pattern.crow_indices().diff()), pattern.col_indices()] = True
    return keep


def _make(name, positions):
    @torch.library.custom_op(f"sparse_explicit_zeros::{name}", mutates_args=())
    def sample(x: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
        return x.clone(memory_format=torch.contiguous_format).masked_fill_(~positions(pattern), 0)

    sample.register_fake(lambda x, pattern: x.new_empty(x.shape))
    return sample


broken = _make("broken", lambda pattern: pattern.to_dense() != 0)
fixed = _make("fixed", _stored_positions)


def reference(x, pattern):
    if pattern.layout != torch.sparse_csr or x.layout != torch.strided or x.dim() != 2 or x.shape != pattern.shape:
        raise ValueError("expected a dense matrix and a CSR matrix of one shape")
    out, crow = x.new_zeros(x.shape), pattern.crow_indices().tolist()
    for row in range(x.shape[0]):
        columns = pattern.col_indices()[crow[row] : crow[row + 1]]
        out[row, columns] = x[row, columns]
    return out


def example():
    return torch.randn(8, 8), torch.randn(8, 8).tril().to_sparse_csr()


def prove(op):
    x, pattern = torch.ones(2, 2), torch.sparse_csr_tensor([0, 1, 2], [1, 0], [5.0, 0.0], (2, 2))
    torch.testing.assert_close(op(x, pattern), reference(x, pattern))
