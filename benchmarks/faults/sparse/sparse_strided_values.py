"""CSR @ dense. `broken` walks the values buffer with unit stride, although the values
of a sparse tensor may be a strided or expanded view."""

import torch

SOURCE = "pytorch/pytorch#111574"


def _make(name, read_values):
    @torch.library.custom_op(f"sparse_strided_values::{name}", mutates_args=())
    def mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        rows = torch.repeat_interleave(a.crow_indices().long().diff())
        terms = read_values(a.values()).double()[:, None] * b.double()[a.col_indices()]
        return terms.new_zeros(a.shape[0], b.shape[1]).index_add_(0, rows, terms).to(b.dtype)

    mm.register_fake(lambda a, b: b.new_empty(a.shape[0], b.shape[1]))
    return mm


broken = _make("broken", lambda values: values.as_strided(values.shape, (1,)))
fixed = _make("fixed", lambda values: values.contiguous())


def reference(a, b):
    if a.layout != torch.sparse_csr or a.dim() != 2 or b.layout != torch.strided or a.dtype != b.dtype:
        raise ValueError("expected a CSR matrix and a dense matrix of one dtype")
    if not b.isfinite().all():
        raise ValueError("the dense operand must be finite")
    return torch.mm(a.to_dense().double(), b.double()).to(b.dtype)


def example():
    return torch.randn(8, 8).tril().to_sparse_csr(), torch.randn(8, 4)


def prove(op):
    values = torch.arange(1.0, 7.0)[::2]
    a = torch.sparse_csr_tensor(torch.tensor([0, 2, 3]), torch.tensor([0, 1, 1]), values, (2, 2))
    torch.testing.assert_close(op(a, torch.eye(2)), reference(a, torch.eye(2)))
