"""Chooses a kernel variant, and how its blocks share the work, from the shape of a product."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from impl.cuda import DeviceInfo
from impl.semi_structured.format import FLOAT8
from impl.semi_structured.kernels.variants import MMA_VARIANTS, WGMMA_VARIANTS, Mma, Wgmma, tile_bytes
from impl.semi_structured.tiles import tile_counts

FEW_ROWS = 16
_SPLITS = (2, 3, 4, 8)
_WAVES_FOR_PAIRS = 3
_MOST_TRANSPOSED_ROWS = 2048


class Plan(NamedTuple):
    variant: Mma | Wgmma
    split: int = 1  # blocks that share out the depth of one patch
    paired: bool = False  # two blocks load x for each other; needs a full patch of rows, and no split


def choose(
    rows: int,
    features: int,
    columns: int,
    dtype: torch.dtype,
    device: DeviceInfo,
    transposed: bool = False,
    promotes: bool = False,
) -> Plan:
    # Hopper's `mma.sp` has no float8 form: the assembler widens each operand first, which takes longer than reading it.
    if device.capability != (9, 0) or (rows <= FEW_ROWS and dtype != FLOAT8 and not transposed):
        return Plan(_choose_mma(rows, features, dtype, device))
    _, depth = tile_counts(features, columns, dtype)
    variants = [
        variant
        for variant in WGMMA_VARIANTS
        if variant.runs_on(device, dtype)
        and (variant.can_transpose or not transposed)
        and (variant.can_promote or not promotes)
        and (variant.boxes < 2 or dtype == FLOAT8)  # only its short patches gain more from a box than from a stage
    ]
    plans = _wgmma_plans(variants, rows, features, depth, device)
    return min(plans, key=lambda plan: _estimated_cycles(plan, rows, features, depth, dtype, device, transposed))


def transposes(rows: int, dtype: torch.dtype, device: DeviceInfo) -> bool:
    """Whether wgmma.cu should do `x @ W`. With many rows, unpacking the weight once for cuBLAS costs less."""
    return device.capability == (9, 0) and dtype in (torch.float16, torch.bfloat16) and rows <= _MOST_TRANSPOSED_ROWS


def _choose_mma(rows: int, features: int, dtype: torch.dtype, device: DeviceInfo) -> Mma:
    narrow, *by_rows = MMA_VARIANTS
    leaves_multiprocessors_idle = features <= narrow.block_features * device.multiprocessors
    for variant in (narrow, *by_rows) if leaves_multiprocessors_idle else by_rows:
        # Twice a block's rows still pays where the next variant has far fewer blocks.
        most_rows = variant.block_rows if variant.block_rows <= FEW_ROWS else 2 * variant.block_rows
        if rows <= most_rows and variant.runs_on(device, dtype):
            return variant
    return by_rows[-1]


def patch_count(variant: Mma | Wgmma, rows: int, features: int) -> int:
    return -(-rows // variant.block_rows) * -(-features // variant.block_features)


def _wgmma_plans(variants: list[Wgmma], rows: int, features: int, depth: int, device: DeviceInfo) -> Iterator[Plan]:
    for variant in variants:
        patches = patch_count(variant, rows, features)
        # Pairs are slower to start but draw less power, which is what limits a long product.
        is_long = patches >= _WAVES_FOR_PAIRS * device.multiprocessors
        yield Plan(variant, paired=is_long and rows >= variant.rows and features >= 16 * variant.block_features)
        for split in _SPLITS:
            # A cluster lies within one group of multiprocessors, so large clusters leave some of each unused.
            usable = device.multiprocessors if split == 2 else device.multiprocessors * 6 // 7
            if patches * split <= usable and depth >= 2 * split and variant.can_split(split):
                yield Plan(variant, split)


def _estimated_cycles(
    plan: Plan, rows: int, features: int, depth: int, dtype: torch.dtype, gpu: DeviceInfo, transposed: bool
) -> float:
    """Only the order of the estimates matters. The constants are fitted to timings on an H100."""
    variant, split = plan.variant, plan.split
    assert isinstance(variant, Wgmma)
    blocks = patch_count(variant, rows, features) * split
    waves, tiles = -(-blocks // gpu.multiprocessors), -(-depth // split)
    rounds = -(-waves // variant.resident(dtype))  # of blocks that run side by side
    area = variant.block_features * variant.block_rows

    # Shared memory is the bottleneck of `wgmma.sp`: it reads x again for every panel, at 128 bytes a cycle.
    weight_bytes = tile_bytes(variant, dtype) - 128 * variant.block_rows
    tile = area / 64 + weight_bytes / 110 + tile_bytes(variant, dtype) / 1100 + 61
    if transposed:  # twice the instructions, and each consumer expands its tile
        tile += area / 180 + 170 * variant.consumers
    crowding = 1 + 0.19 * blocks / (waves * gpu.multiprocessors)
    multiplying = waves * tiles * tile * crowding
    streaming = features * depth * weight_bytes / variant.block_features / 1900
    starting_and_storing = 410 * rounds + 0.024 * waves * area
    adding = 0 if split == 1 else 770 + 0.26 * area * (split - 1) / split
    return (multiplying**4 + streaming**4) ** 0.25 + starting_and_storing + adding
