"""Chooses a block-sparse kernel's variant. It sees only sizes: where the blocks lie stays on the device."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from impl.batched.blocks.variants import HALVES, Mma, Wgmma
from impl.batched.strips import divide_up
from impl.cuda import DeviceInfo

SMALLEST_SIDE = 16  # of a tensor core's tile
_MOST_FOR_WGMMA = 2**31 - 2**10  # it counts in 32 bits
_PATCHES = (  # rows, panels, consumers, resident, producers
    (256, 1, 2, 1, 4),
    (128, 2, 2, 1, 4),
    (128, 1, 2, 2, 2),
    (128, 1, 1, 2, 4),
    (64, 2, 2, 2, 2),
    (64, 2, 1, 2, 4),
    (32, 4, 1, 2, 4),
    (32, 2, 1, 4, 2),
    (32, 1, 1, 4, 2),
    (16, 4, 1, 4, 1),
    (16, 2, 1, 4, 2),
)


class Sizes(NamedTuple):
    """In the order of `Pattern` in pattern.cuh, and then the columns of the dense operands."""

    batch: int
    block_rows: int
    block_columns: int
    nnz: int  # blocks in each matrix
    height: int
    width: int
    columns: int

    @property
    def rows(self) -> int:
        return self.block_rows * self.height

    @property
    def depth(self) -> int:
        return self.block_columns * self.width

    @property
    def share(self) -> float:
        """Of the blocks that are stored."""
        return min(1.0, self.nnz / (self.block_rows * self.block_columns))


def uses_tensor_cores(height: int, width: int, dtype: torch.dtype, gpu: DeviceInfo) -> bool:
    return dtype in HALVES and gpu.capability >= (8, 0) and min(height, width) >= SMALLEST_SIDE


def tile_side(block_side: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides the side."""
    return min(most, block_side & -block_side)


def choose(sizes: Sizes, gpu: DeviceInfo) -> Mma | Wgmma:
    """For blocks whose sides are multiples of 16."""
    estimates: dict[Mma | Wgmma, float] = {
        each: _mma_microseconds(each, sizes, gpu) for each in mma_variants(sizes.height)
    }
    counts = sizes.depth, sizes.nnz * sizes.height, sizes.batch * sizes.rows * divide_up(sizes.columns, 64)
    if gpu.capability == (9, 0) and max(*counts, sizes.columns) <= _MOST_FOR_WGMMA:
        estimates |= {each: _wgmma_microseconds(each, sizes, gpu) for each in wgmma_variants(sizes.height, sizes.width)}
    return min(estimates, key=estimates.__getitem__)


def mma_variants(height: int) -> list[Mma]:
    return [
        variant
        for variant in (Mma(16, 1), Mma(16, 4), Mma(32, 1), Mma(32, 4), Mma(64, 1))
        if height % variant.height == 0
    ]


def wgmma_variants(height: int, width: int) -> Iterator[Wgmma]:
    for rows, panels, consumers, resident, producers in _PATCHES:
        slice_height = tile_side(height, min(rows, 128))
        variant = Wgmma(
            slice_height, tile_side(width, 64), rows // slice_height, panels, consumers, resident, producers
        )
        if variant.stages >= 3:
            yield variant


def patch_count(variant: Wgmma, sizes: Sizes) -> int:
    return sizes.batch * divide_up(sizes.rows, variant.rows) * divide_up(sizes.columns, variant.columns)


# The estimates are for blocks at random places, and only their order matters. Their constants are fitted on an H200.
# Warps and thread blocks on one multiprocessor hide each other's waits, and share its bandwidth.


def _mma_microseconds(variant: Mma, sizes: Sizes, gpu: DeviceInfo) -> float:
    warps = sizes.batch * sizes.rows // variant.height * divide_up(sizes.columns, 64) * variant.team
    steps = sizes.depth * sizes.share / 16 / variant.team  # of each warp
    waves, resident = divide_up(warps, gpu.multiprocessors), {16: 16, 32: 12, 64: 8}[variant.height]
    waiting = max(1, waves / resident) * (1 + (0.15 + 0.01 * variant.height) * steps)
    working = waves * (steps + 3) * (variant.height + min(64, sizes.columns)) / 1500
    return math.hypot(waiting, working)


def _wgmma_microseconds(variant: Wgmma, sizes: Sizes, gpu: DeviceInfo) -> float:
    lists = max(1, variant.rows // sizes.height)  # that a patch merges
    stages = sizes.depth / variant.depth * (1 - (1 - sizes.share) ** lists)
    slices = sizes.depth / variant.depth * sizes.share * variant.slices
    loaded = (stages * variant.columns + slices * variant.height) * variant.depth
    multiplied = slices * variant.height * variant.depth * variant.columns
    waves = divide_up(patch_count(variant, sizes), gpu.multiprocessors)
    waiting = max(1, waves / variant.resident) * (0.78 + 0.25 * stages + 0.0046 * slices)
    working = waves * (loaded / 58e3 + multiplied / 7.3e6 + variant.rows * variant.columns / 15e3 + 0.011 * slices)
    return math.hypot(waiting, working)
