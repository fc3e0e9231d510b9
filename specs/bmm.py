"""A batch of sparse matrices times a batch of dense ones."""

from typing import Any

import torch

import impl
from impl.batched import cuda
from impl.batched.strips import Strips
from impl.cuda import device_info
from opcheck import OneOf, Size, SparseTensor, Spec, Tensor


def wrapped(sparse: torch.Tensor) -> Any:
    """The operand's own buffers. An empty tensor carries its shape, since opcheck compiles integers as constants."""
    return impl.traceable(sparse), torch.empty(*sparse.shape, 0, dtype=torch.uint8)


def sparse_bmm(operand: Any, dense: torch.Tensor, *, deterministic: bool = False) -> torch.Tensor:
    sparse, extent = operand
    return impl.bmm(sparse._replace(shape=extent.shape[:3]), dense, deterministic=deterministic)


def dense_bmm(sparse: torch.Tensor, dense: torch.Tensor, *, deterministic: bool = False) -> torch.Tensor:
    wide = torch.promote_types(dense.dtype, torch.float32)  # duplicates add up before any rounding
    product = torch.bmm(sparse.to(wide).to_dense(), dense.to(wide)).to(dense.dtype)
    if sparse.layout == torch.sparse_coo and dense.isinf().any():
        return product.masked_fill(sum_of_each_entry(sparse.detach(), dense.detach()).isnan(), torch.nan)
    return product


def sum_of_each_entry(sparse: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    """Each duplicate is multiplied by itself, so an infinity may meet a zero or both signs that their sum hides."""
    matrix, row, column = sparse._indices()
    terms = sparse._values().double()[:, None] * dense.double()[matrix, column]
    return terms.new_zeros(*sparse.shape[:2], dense.shape[2]).index_put((matrix, row), terms, accumulate=True)


LAYOUTS = (
    Strips(staged=True, lanes=8, vectors=2, threads=256, chunks=1),
    Strips(staged=True, lanes=2, vectors=1, threads=64, chunks=3),
    Strips(staged=False, lanes=16, vectors=2, threads=128, chunks=2),
)


@torch.library.custom_op("opcheck_specs::bmm_in_strips", mutates_args=())
def bmm_in_strips(parts: list[torch.Tensor], dense: torch.Tensor, rows: int, flag: bool, index: int) -> torch.Tensor:
    """The product on the two kernels that only large operands reach by themselves. `flag` says "coalesced"."""
    layout, is_coo = LAYOUTS[index], len(parts) == 2
    arguments: tuple = (*parts, dense, rows, flag, False) if is_coo else (*parts, dense, rows, False)
    if not (dense.is_cuda and dense.numel() and rows):
        return (torch.ops.impl.bmm_coo if is_coo else torch.ops.impl.bmm_csr)(*arguments)
    if dense.shape[1] * layout.lanes * layout.vectors * 16 > device_info(dense.device.index).shared_bytes:
        layout = layout._replace(staged=False)
    launch: Any = cuda.bmm_coo if is_coo else cuda.bmm_csr
    return launch(*arguments, layout)


@bmm_in_strips.register_fake
def _(parts: list[torch.Tensor], dense: torch.Tensor, rows: int, flag: bool, index: int) -> torch.Tensor:
    return dense.new_empty(dense.shape[0], rows, dense.shape[2])


def on_every_layout(operand: Any, dense: torch.Tensor) -> tuple[torch.Tensor, ...]:
    sparse, extent = operand
    parts = [part for part in sparse if isinstance(part, torch.Tensor)]
    is_coalesced = isinstance(sparse, impl.BatchedCOO) and sparse.coalesced
    return tuple(bmm_in_strips(parts, dense, extent.shape[1], is_coalesced, index) for index in range(len(LAYOUTS)))


def once_for_every_layout(sparse: torch.Tensor, dense: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(dense_bmm(sparse, dense) for _ in LAYOUTS)


b, m, k, n = Size("b", example=3), Size("m"), Size("k"), Size("n")

bmm = Spec(
    sparse_bmm,
    dense_bmm,
    args={"sparse": SparseTensor(b, m, k, formats=("coo", "csr"), convert=wrapped), "dense": Tensor(b, k, n)},
    kwargs={"deterministic": OneOf(False, True)},
    dtypes=(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    multilinear=True,
)


def block_sparse(rows: Size, depth: Size, **options: Any) -> dict[str, Tensor]:
    return {
        "sparse": SparseTensor(b, rows, depth, formats=["bsr"], convert=wrapped, **options),
        "dense": Tensor(b, depth, n),
    }


bmm_bsr = Spec(
    sparse_bmm,
    dense_bmm,
    args=block_sparse(Size("m", example=8, multiple_of=2), Size("k", example=12, multiple_of=2)),
    dtypes=bmm.dtypes,
    multilinear=True,
)
bmm_bsr_tensor_cores = Spec(
    sparse_bmm,
    dense_bmm,
    args=block_sparse(
        Size("m", example=64, multiple_of=16),
        Size("k", example=64, multiple_of=16),
        blocksizes=[(16, 16), (32, 32), (64, 64), (128, 128), (16, 64), (48, 16), (24, 24)],
    ),
    dtypes=(torch.bfloat16, torch.float16),
    multilinear=True,
)

kernels_bmm = Spec(
    on_every_layout,
    once_for_every_layout,
    args={
        "sparse": SparseTensor(b, m, k, formats=("coo", "csr"), convert=wrapped, grad=False),
        "dense": Tensor(b, k, n, grad=False),
    },
    dtypes=bmm.dtypes,
    multilinear=True,
)
