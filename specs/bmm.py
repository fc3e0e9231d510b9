"""A batch of sparse matrices times a batch of dense ones."""

import torch

import impl
from opcheck import OneOf, Size, SparseTensor, Spec, Tensor


def dense_bmm(sparse: torch.Tensor, dense: torch.Tensor, *, deterministic: bool = False) -> torch.Tensor:
    wide = torch.promote_types(dense.dtype, torch.float32)  # duplicates add up before any rounding
    return torch.bmm(sparse.to(wide).to_dense(), dense.to(wide)).to(dense.dtype)


b, m, k, n = Size("b", example=3), Size("m"), Size("k"), Size("n")

bmm = Spec(
    impl.bmm,
    dense_bmm,
    # The wrapper keeps the operand's own buffers, and lets it into a compiled graph.
    args={"sparse": SparseTensor(b, m, k, formats=("coo", "csr"), convert=impl.traceable), "dense": Tensor(b, k, n)},
    kwargs={"deterministic": OneOf(False, True)},
    dtypes=(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    multilinear=True,
)
