"""Dense to CSR, CSC, BSR and BSC.

Results are compared as compressed indices, plain indices and values, since `to_dense()` would hide a wrong order or a
stored zero.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

import impl
from opcheck import Size, Spec, Tensor, batch

Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int8, torch.bool)


def converted(dense: torch.Tensor, by_columns: bool, blocksize: tuple[int, ...]) -> Parts:
    """The public function's result, or, since a graph cannot hold that, the result of the operator beneath it."""
    if torch.compiler.is_compiling():
        return torch.ops.impl.compress(dense, by_columns, blocksize)
    if by_columns:
        sparse = impl.to_sparse_bsc(dense, blocksize) if blocksize else impl.to_sparse_csc(dense)
        return sparse.ccol_indices(), sparse.row_indices(), sparse.values()
    sparse = impl.to_sparse_bsr(dense, blocksize) if blocksize else impl.to_sparse_csr(dense)
    return sparse.crow_indices(), sparse.col_indices(), sparse.values()


def by_masking(dense: torch.Tensor, by_columns: bool, blocksize: tuple[int, ...]) -> Parts:
    (*leading, rows, columns), (height, width) = dense.shape, blocksize or (1, 1)
    blocks = dense.reshape(*leading, rows // height, height, columns // width, width)
    blocks = blocks.movedim((-4, -2), (-3, -4) if by_columns else (-4, -3))
    kept = (blocks != 0).any(-1).any(-1)
    (nnz,) = kept.sum((-2, -1)).unique().tolist() or [0]  # raises where the matrices' counts differ
    compressed = torch.nn.functional.pad(kept.sum(-1).cumsum(-1), (1, 0))
    return compressed, kept.nonzero()[:, -1].reshape(*leading, nnz), blocks[kept].reshape(*leading, nnz, *blocksize)


def equal_counts(values: torch.Tensor, sizes: Mapping[str, Any], generator: torch.Generator) -> torch.Tensor:
    """Keeps equally many blocks in each matrix, at places of its own. Half of the rest become -0.0."""
    leading, grid = values.shape[:-2], (sizes["rows"], sizes["columns"])
    blocksize = sizes.get("height", 1), sizes.get("width", 1)

    def choose(count: int, *shape: int) -> torch.Tensor:
        return torch.rand(*shape, generator=generator).argsort(-1) < count

    share = (0.3, 0.05, 0.5, 0.8, 0.3, 0.0, 1.0)[int(torch.randint(7, (), generator=generator))]
    kept = choose(math.ceil(share * math.prod(grid)), *leading, math.prod(grid)).view(*leading, *grid, 1, 1)
    # One element of a kept block is sure to be non-zero, and in half of them it is the only one.
    witness = choose(1, *leading, *grid, math.prod(blocksize)).view(*leading, *grid, *blocksize)
    full = torch.rand(kept.shape, generator=generator) < 0.5
    needed, allowed = (
        mask.transpose(-3, -2).reshape(values.shape) for mask in (kept & witness, kept & (witness | full))
    )
    zeros = torch.where(torch.rand(values.shape, generator=generator) < 0.5, -0.0, 0.0).to(values.dtype)
    return torch.where(allowed, values.masked_fill(needed & (values == 0), 1), zeros)


def conversion(by_columns: bool, blocked: bool) -> Spec:
    rows, columns = Size("rows", example=4), Size("columns", example=5)  # in blocks
    height, width = Size("height", example=2, min=1, max=32), Size("width", example=3, min=1, max=32)
    matrix = (rows * height, columns * width) if blocked else (rows, columns)
    dense = Tensor(*batch(), *matrix, pattern=equal_counts)
    arguments = {"dense": dense, "by_columns": by_columns, "blocksize": (height, width) if blocked else ()}
    return Spec(converted, by_masking, args=arguments, dtypes=DTYPES)


to_sparse_csr = conversion(by_columns=False, blocked=False)
to_sparse_csc = conversion(by_columns=True, blocked=False)
to_sparse_bsr = conversion(by_columns=False, blocked=True)
to_sparse_bsc = conversion(by_columns=True, blocked=True)
