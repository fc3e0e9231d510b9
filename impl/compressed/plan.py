"""Chooses the kernels and their geometry for one layout of input. The fields match the structs of the `.cu` files."""

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from impl.compressed.format import Format
from impl.cuda import Kernel

THREADS = 256
_ROWS_AT_ONCE = 8  # of mark.cu
_ALL_BITS = 2**64 - 1
_NO_NEGATIVE_ZERO = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)

COMPARE = Kernel(Path(__file__).with_name("compare.cu"), "compare", "PqqP")
TENSORS = struct.Struct("8q")  # of fill.cu


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    problem: bytes


class Plan(NamedTuple):
    marking: Launch | None  # only for blocks of several elements
    counting: Launch
    filling: Launch
    matrices: int
    slots: int  # in the whole batch
    segments_each: int  # of one matrix
    units: int  # copies for one slot


class _Axis(NamedTuple):
    size: int
    stride: int  # in bytes; 0 where the size is 1


class _Grid(NamedTuple):
    lines: _Axis
    slots: _Axis
    batch: Sequence[_Axis]  # innermost first

    def fields(self) -> tuple[int, ...]:
        sizes, strides = zip(*self.batch)
        return self.lines.size, self.slots.size, self.lines.stride, self.slots.stride, *sizes, *strides

    def of_marks(self) -> "_Grid":
        """The same sizes, as contiguous bytes."""
        sizes = [axis.size for axis in (self.slots, self.lines, *self.batch)]
        slots, lines, *batch = (_Axis(size, math.prod(sizes[:depth])) for depth, size in enumerate(sizes))
        return _Grid(lines, slots, batch)


@functools.lru_cache(maxsize=1024)
def plan(
    format: Format, shape: Sequence[int], strides: Sequence[int], address: int, dtype: torch.dtype, processors: int
) -> Plan:
    """`address` matters only modulo 16. The input has at least one element."""
    view = format.view(torch.empty_strided(shape, strides, device="meta"))
    axes = [_Axis(size, stride * dtype.itemsize * (size > 1)) for size, stride in zip(view.shape, view.stride())]
    *batch, lines, slots, height, width = axes if format.blocksize else [*axes, _Axis(1, 0), _Axis(1, 0)]
    dense, matrices = _Grid(lines, slots, _merged(batch)), math.prod(shape[:-2])
    pattern, element, magnitude, mark = dense, dtype.itemsize, _magnitude(dtype), None

    if height.size * width.size > 1:
        mark = _mark(dense, height, width, address, dtype)
        pattern, element, magnitude = dense.of_marks(), 1, _ALL_BITS

    across = _is_across(pattern.lines, pattern.slots)
    # Tiles are as wide as a warp, but read across they need 16 lines to make use of each memory sector.
    word_bits = min(4 if across else 5, _bits_for(_divide_up(slots.size, 32)))
    all_lines, tile_slots = matrices * lines.size, 32 << word_bits
    line_groups = _divide_up(all_lines, THREADS >> word_bits)
    # Lines are cut only as far as it takes to fill the device, so there are about as many counts as lines.
    segment_slots = _divide_up(slots.size, tile_slots * _divide_up(16 * processors, line_groups)) * tile_slots
    segments = _divide_up(slots.size, segment_slots)
    fields = (*pattern.fields(), all_lines, word_bits, line_groups, segments, segment_slots)

    unit, block = _block(dense, height, width, address, dtype.itemsize)
    options = len(dense.batch), magnitude, element, across
    grid, threads = (line_groups * segments, 1, 1), (THREADS, 1, 1)
    count = Launch(_count_kernel(*options), grid, threads, _pack(*fields))
    fill = Launch(
        _fill_kernel(*options, unit, mark is not None), grid, threads, _pack(*fields, *dense.fields(), *block)
    )
    return Plan(mark, count, fill, matrices, all_lines * slots.size, lines.size * segments, block[0] * block[1])


def _mark(dense: _Grid, height: _Axis, width: _Axis, address: int, dtype: torch.dtype) -> Launch:
    """Order does not matter to a mark, so both the grid and the block are walked in memory order."""
    transposed = _is_across(dense.lines, dense.slots)
    grid = _Grid(dense.slots, dense.lines, dense.batch) if transposed else dense
    if _is_across(height, width):
        height, width = width, height
    unit, block = _block(grid, height, width, address, dtype.itemsize)
    sharing_rows = min(8, 1 << _bits_for(_divide_up(block[0], _ROWS_AT_ONCE)))
    threads_in_x = THREADS // sharing_rows
    lane_bits = _bits_for(min(block[1], threads_in_x))
    blocks = math.prod(axis.size for axis in (grid.lines, grid.slots, *grid.batch))
    return Launch(
        _mark_kernel(len(grid.batch), _magnitude(dtype), unit),
        (_divide_up(blocks, threads_in_x >> lane_bits), 1, 1),
        (threads_in_x, sharing_rows, 1),
        _pack(*grid.fields(), *block, blocks, lane_bits, transposed),
    )


def _block(grid: _Grid, height: _Axis, width: _Axis, address: int, itemsize: int) -> tuple[int, tuple[int, ...]]:
    """The widest load, in bytes, that suits every block, and the fields of a `Block` read in such loads."""
    if width.stride != itemsize:
        return itemsize, (height.size, width.size, height.stride, width.stride)
    strides = (axis.stride for axis in (height, grid.lines, grid.slots, *grid.batch))
    unit = math.gcd(16, address, width.size * itemsize, *strides)
    return unit, (height.size, width.size * itemsize // unit, height.stride, unit)


def _is_across(outer: _Axis, inner: _Axis) -> bool:
    """Whether memory order has these two axes the other way round."""
    return outer.size > 1 and (inner.size == 1 or outer.stride < inner.stride)


def _merged(batch: Sequence[_Axis]) -> list[_Axis]:
    """The fewest axes that step through the same matrices, innermost first."""
    merged: list[_Axis] = []
    for axis in reversed(batch):
        if merged and axis.stride == merged[-1].size * merged[-1].stride:
            merged[-1] = _Axis(merged[-1].size * axis.size, merged[-1].stride)
        elif axis.size > 1:
            merged.append(axis)
    return merged or [_Axis(1, 0)]


def _magnitude(dtype: torch.dtype) -> int:
    """Eight bytes' worth of every bit but the signs that a zero may carry."""
    if not (dtype.is_floating_point or dtype.is_complex) or dtype in _NO_NEGATIVE_ZERO:
        return _ALL_BITS
    bits = 8 * dtype.itemsize // (2 if dtype.is_complex else 1)
    return _ALL_BITS - sum(1 << sign for sign in range(bits - 1, 64, bits))


def _bits_for(count: int) -> int:
    return (count - 1).bit_length()


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _pack(*fields: int) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)


def _kernel(name: str, parameters: str, batch_dimensions: int, magnitude: int, **defines: int) -> Kernel:
    common = {"BATCH_DIMENSIONS": batch_dimensions, "MAGNITUDE": f"{magnitude:#x}ull"}
    return Kernel(Path(__file__).with_name(f"{name}.cu"), name, parameters, common | defines)


def _grid_fields(batch_dimensions: int) -> int:
    return 4 + 2 * batch_dimensions


@functools.cache
def _mark_kernel(dimensions: int, magnitude: int, unit: int) -> Kernel:
    return _kernel("mark", f"PP{8 * (_grid_fields(dimensions) + 7)}s", dimensions, magnitude, UNIT=unit)


@functools.cache
def _count_kernel(dimensions: int, magnitude: int, element: int, across: bool) -> Kernel:
    parameters = f"PP{8 * (_grid_fields(dimensions) + 5)}s"
    return _kernel("count", parameters, dimensions, magnitude, ELEMENT=element, ACROSS=across)


@functools.cache
def _fill_kernel(dimensions: int, magnitude: int, element: int, across: bool, unit: int, blocked: bool) -> Kernel:
    parameters = f"{TENSORS.size}s{8 * (2 * _grid_fields(dimensions) + 9)}s"
    return _kernel(
        "fill", parameters, dimensions, magnitude, ELEMENT=element, ACROSS=across, UNIT=unit, BLOCKED=blocked
    )


def kernel_variants() -> Iterator[Kernel]:
    """Every size of element and of load, and each value of the other options."""
    yield COMPARE
    for turn, dtype in enumerate((torch.bool, torch.float16, torch.float32, torch.float64, torch.complex128)):
        dimensions, magnitude, size = 1 + turn % 3, _magnitude(dtype), dtype.itemsize
        yield _mark_kernel(dimensions, magnitude, size)
        yield _count_kernel(dimensions, magnitude, size, turn % 2 == 0)
        yield _fill_kernel(dimensions, magnitude, size, turn % 2 == 1, size, False)
        yield _fill_kernel(dimensions, _ALL_BITS, 1, False, size, True)
