"""CSR @ vector. For int32 indices the row of each entry comes from a scan over marks at the row starts; `broken`
sets those marks and does not add them, so the rows after an empty one move up."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, accumulate):
    @torch.library.custom_op(f"sparse_int32_row_heads_skip_empty::{name}", mutates_args=())
    def mv(a: Tensor, v: Tensor) -> Tensor:
        crow, acc = a.crow_indices(), torch.promote_types(v.dtype, torch.float32)
        terms = a.values().to(acc) * v.to(acc)[a.col_indices()]
        if crow.dtype == torch.int32:
            starts, marks = crow[1:-1].long(), torch.zeros(len(terms) + 1, dtype=torch.int64)
            rows = marks.index_put_((starts,), torch.ones_like(starts), accumulate).cumsum(0)[:-1]
        else:
            rows = torch.repeat_interleave(crow.diff())
        return terms.new_zeros(a.shape[0]).index_add_(0, rows, terms).to(v.dtype)

    mv.register_fake(lambda a, v: v.new_empty(a.shape[0]))
    return mv


broken = _make("broken", False)
fixed = _make("fixed", True)


def reference(a, v):
    if a.layout != torch.sparse_csr or a.dim() != 2 or v.layout != torch.strided or v.shape != a.shape[1:]:
        raise ValueError("expected a CSR matrix and a dense vector as long as its rows")
    a = a.to_dense()
    if a.dtype != v.dtype or not a.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    if not all((t.double().abs() <= 1e6).all() for t in (a, v)):
        raise ValueError("expected magnitudes of at most 1e6")
    return (a.double() @ v.double()).to(v.dtype)


def example():
    return torch.randn(8, 12).tril().to_sparse_csr(), torch.randn(12)


def prove(op):
    crow, col = torch.tensor([0, 1, 1, 2], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)
    args = torch.sparse_csr_tensor(crow, col, torch.tensor([1.0, 2.0]), (3, 2)), torch.ones(2)
    torch.testing.assert_close(op(*args), reference(*args))
