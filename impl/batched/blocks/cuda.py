"""Launches the block-sparse kernels. Nothing here waits for the device.

On a GPU that cannot run them, the code for the CPU runs there instead.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from impl.batched import validation
from impl.batched.blocks import cpu
from impl.batched.blocks.plan import SMALLEST_SIDE, Sizes, choose, patch_count, tile_side, uses_tensor_cores
from impl.batched.blocks.variants import (
    PATTERN,
    PRODUCT,
    SAMPLED,
    Mma,
    Simt,
    Variant,
    Wgmma,
    check_kernel,
    product_kernel,
    sampled_kernel,
)
from impl.batched.plan import vector_width
from impl.batched.strips import divide_up
from impl.cuda import Kernel, Launch, allocator, device_info, runs_kernels
from impl.cuda.driver import tensor_map

_PIECE = 8  # halves in 16 bytes, to which the kernels on tensor cores need each row aligned


def bmm_bsr(
    crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int, variant: Variant | None = None
) -> Tensor:
    """A `variant` overrides the choice by size, so that tests can reach every one."""
    if not runs_kernels(dense.device):
        return cpu.bmm_bsr(crow, col, values, dense, rows)
    validation.check_bsr(crow, col, values, dense, rows)
    (batch, nnz, height, width), (_, depth, columns), device = values.shape, dense.shape, dense.get_device()
    if not (nnz and rows and dense.numel()):
        return _checked_zeros(crow, col, depth // width, dense, (batch, rows, columns))
    sizes = Sizes(batch, rows // height, depth // width, nnz, height, width, columns)
    if not uses_tensor_cores(height, width, dense.dtype, device_info(device)):
        if dense.stride(2) > 1 and nnz * height >= 16 * sizes.block_columns:
            dense = dense.contiguous()  # a strided row is read an element at a time, which by now costs more
        variant = Simt(min(8, 1 << (height - 1).bit_length()), _vector_width(dense))
    elif (height | width) % SMALLEST_SIDE or columns % _PIECE:
        values = _padded_blocks(values)
        padded = bmm_bsr(crow, col, values, _padded_rows(dense, width), sizes.block_rows * values.shape[2], variant)
        return padded.unflatten(1, (sizes.block_rows, -1))[:, :, :height, :columns].flatten(1, 2).contiguous()
    else:
        values, dense = _contiguous(values), _aligned(dense)
    return _prepare_product(sizes, dense.dtype, col.dtype, device, variant)(_pattern(crow, col, sizes), values, dense)


def sampled_bsr(crow: Tensor, col: Tensor, left: Tensor, right: Tensor, height: int, width: int) -> Tensor:
    if not runs_kernels(left.device):
        return cpu.sampled_bsr(crow, col, left, right, height, width)
    validation.check_sampled_bsr(crow, col, left, right, height, width)
    (batch, rows, columns), nnz, device = left.shape, col.shape[1], left.get_device()
    sizes = Sizes(batch, rows // height, right.shape[1] // width, nnz, height, width, columns)
    if not (nnz and left.numel() and right.numel()):
        return _checked_zeros(crow, col, sizes.block_columns, left, (batch, nnz, height, width))
    if not uses_tensor_cores(height, width, left.dtype, device_info(device)):
        name, tile, lanes = "sampled", (min(4, height), min(4, width)), 8
    elif (height | width) % SMALLEST_SIDE or columns % _PIECE:
        left, right = _padded_rows(left, height), _padded_rows(right, width)
        padded = sampled_bsr(crow, col, left, right, height + -height % SMALLEST_SIDE, width + -width % SMALLEST_SIDE)
        return padded[:, :, :height, :width].contiguous()
    else:
        name, tile, lanes = "sampled_mma", (tile_side(height, 64), tile_side(width, 64)), 32
        left, right = _aligned(left), _aligned(right)

    out, vector = left.new_empty(batch, nnz, height, width), min(_vector_width(left), _vector_width(right))
    tiles = batch * nnz * divide_up(height, tile[0]) * divide_up(width, tile[1])
    launch = _bind(sampled_kernel(name, tile, vector, left.dtype, col.dtype), device, tiles * lanes)
    operands = left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride(), out.data_ptr(), columns // vector
    pattern = _pattern(crow, col, sizes)
    launch(pattern + SAMPLED.pack(*operands))
    _bind_check(sizes, col.dtype, device)(pattern)
    return out


@functools.lru_cache(maxsize=1024)
def _prepare_product(
    sizes: Sizes, dtype: torch.dtype, index: torch.dtype, device: int, variant: Variant | None
) -> Callable[[bytes, Tensor, Tensor], Tensor]:
    """Works out all that the sizes decide, and returns a function of the pattern, the values and the dense operand."""
    variant = variant or choose(sizes, device_info(device))
    kernel, check = product_kernel(variant, dtype, index), _bind_check(sizes, index, device)
    new_result = allocator((sizes.batch, sizes.rows, sizes.columns), dtype, device)
    if isinstance(variant, Wgmma):
        multiply = _bind_wgmma(kernel, variant, sizes, device)
    else:
        multiply = _bind_plain(kernel, variant, sizes, device)

    def product(pattern: bytes, values: Tensor, dense: Tensor) -> Tensor:
        out = new_result()
        multiply(pattern, values, dense, out)
        check(pattern)
        return out

    return product


def _bind_plain(kernel: Kernel, variant: Simt | Mma, sizes: Sizes, device: int) -> Launch:
    if isinstance(variant, Mma):
        across = 32 * variant.team * divide_up(sizes.columns, 64)
    else:
        across = sizes.columns // variant.width
    launch = _bind(kernel, device, sizes.batch * sizes.block_rows * divide_up(sizes.height, variant.height) * across)

    def multiply(pattern: bytes, values: Tensor, dense: Tensor, out: Tensor) -> None:
        operands = values.data_ptr(), *values.stride(), dense.data_ptr(), *dense.stride(), out.data_ptr()
        launch(pattern + PRODUCT.pack(*operands, sizes.columns))

    return multiply


def _bind_wgmma(kernel: Kernel, variant: Wgmma, sizes: Sizes, device: int) -> Launch:
    blocks = min(patch_count(variant, sizes), device_info(device).multiprocessors * variant.resident)
    launch = kernel.bind(device, (blocks, 1, 1), (variant.threads, 1, 1), variant.shared_bytes)
    batch, stacked_rows, width, columns = sizes.batch, sizes.nnz * sizes.height, sizes.width, sizes.columns
    of_values = (batch, stacked_rows, width), (stacked_rows * width, width), (variant.height, variant.depth)
    of_out = (batch, sizes.rows, columns), (sizes.rows * columns, columns), (variant.box_rows, 64)
    dense_shape, dense_box = (batch, sizes.depth, columns), (variant.depth, 64)

    def multiply(pattern: bytes, values: Tensor, dense: Tensor, out: Tensor) -> None:
        launch(
            tensor_map(device, values.data_ptr(), 2, *of_values),
            tensor_map(device, dense.data_ptr(), 2, dense_shape, dense.stride()[:2], dense_box),
            tensor_map(device, out.data_ptr(), 2, *of_out),
            pattern,
            columns,
        )

    return multiply


def _bind(kernel: Kernel, device: int, threads: int) -> Launch:
    return kernel.bind(device, (divide_up(threads, 128), 1, 1), (128, 1, 1))


@functools.lru_cache(maxsize=1024)
def _bind_check(sizes: Sizes, index: torch.dtype, device: int) -> Launch:
    return _bind(check_kernel(index), device, sizes.batch * max(sizes.block_rows + 1, sizes.nnz))


def _pattern(crow: Tensor, col: Tensor, sizes: Sizes) -> bytes:
    return PATTERN.pack(crow.data_ptr(), *crow.stride(), col.data_ptr(), *col.stride(), *sizes[:-1])


def _checked_zeros(crow: Tensor, col: Tensor, block_columns: int, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The result of a product with no terms."""
    batch, nnz = col.shape
    if batch:
        sizes = Sizes(batch, crow.shape[1] - 1, block_columns, nnz, height=1, width=1, columns=0)
        like.new_zeros(1)  # the check must follow a kernel that has waited for all earlier ones
        _bind_check(sizes, col.dtype, like.get_device())(_pattern(crow, col, sizes))
    return like.new_zeros(shape)


def _vector_width(dense: Tensor) -> int:
    return vector_width(dense.data_ptr(), dense.stride(), dense.shape[2], dense.itemsize)


def _aligned(dense: Tensor) -> Tensor:
    return dense if _vector_width(dense) == _PIECE else dense.clone(memory_format=torch.contiguous_format)


def _contiguous(values: Tensor) -> Tensor:
    is_ready = values.is_contiguous() and values.data_ptr() % 16 == 0
    return values if is_ready else values.clone(memory_format=torch.contiguous_format)


def _padded_blocks(values: Tensor) -> Tensor:
    """With zeros up to whole tiles. They meet only other padding, or give rows that are cut off again."""
    extra_rows, extra_columns = (-side % SMALLEST_SIDE for side in values.shape[2:])
    return pad(values, (0, extra_columns, 0, extra_rows)) if extra_rows or extra_columns else values


def _padded_rows(dense: Tensor, side: int) -> Tensor:
    """With zeros after each `side` rows, to match `_padded_blocks`, and after each row, to align the next."""
    return pad(dense.unflatten(1, (-1, side)), (0, -dense.shape[2] % _PIECE, 0, -side % SMALLEST_SIDE)).flatten(1, 2)
