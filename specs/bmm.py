"""A batch of sparse matrices times a batch of dense ones."""

from typing import Any

import torch

import impl
from opcheck import OneOf, Size, SparseTensor, Spec, Tensor


def wrapped(sparse: torch.Tensor) -> Any:
    """The operand's own buffers. An empty tensor carries its shape, since opcheck compiles integers as constants."""
    return impl.traceable(sparse), torch.empty(*sparse.shape, 0, dtype=torch.uint8)


def sparse_bmm(operand: Any, dense: torch.Tensor, *, deterministic: bool = False) -> torch.Tensor:
    sparse, extent = operand
    return impl.bmm(sparse._replace(shape=extent.shape[:3]), dense, deterministic=deterministic)


def dense_bmm(sparse: torch.Tensor, dense: torch.Tensor, *, deterministic: bool = False) -> torch.Tensor:
    wide = torch.promote_types(dense.dtype, torch.float32)  # duplicates add up before any rounding
    return torch.bmm(sparse.to(wide).to_dense(), dense.to(wide)).to(dense.dtype)


b, m, k, n = Size("b", example=3), Size("m"), Size("k"), Size("n")

bmm = Spec(
    sparse_bmm,
    dense_bmm,
    args={"sparse": SparseTensor(b, m, k, formats=("coo", "csr"), convert=wrapped), "dense": Tensor(b, k, n)},
    kwargs={"deterministic": OneOf(False, True)},
    dtypes=(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    multilinear=True,
)
