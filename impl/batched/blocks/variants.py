"""The shapes in which the block-sparse kernels are compiled."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from impl.batched.plan import number_types
from impl.batched.validation import INDEX_DTYPES, VALUE_DTYPES
from impl.cuda import Kernel

# The `Pattern` of pattern.cuh, and what follows it in `Product` and in `Sampled`.
PATTERN, PRODUCT, SAMPLED = struct.Struct("12q"), struct.Struct("11q"), struct.Struct("10q")
HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}

_HERE = Path(__file__).parent
_HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor; each block takes 1 KiB more than it asks for
_STAGE_OVERHEAD = 24  # bytes: two barriers and a mask
_MOST_STAGES = 32


class Simt(NamedTuple):
    """The definitions that product.cu takes."""

    height: int
    width: int  # of a vector


class Mma(NamedTuple):
    """The definitions that product_mma.cu takes."""

    height: int
    team: int  # warps: one, or all four of a thread block


class Wgmma(NamedTuple):
    """The definitions that product_wgmma.cu takes."""

    height: int
    depth: int
    slices: int
    panels: int
    consumers: int
    resident: int
    producers: int

    @property
    def rows(self) -> int:
        return self.slices * self.height

    @property
    def columns(self) -> int:
        return 64 * self.panels * self.consumers

    @property
    def threads(self) -> int:
        return 128 * self.consumers + 32 * self.producers

    @property
    def box_rows(self) -> int:
        return min(self.rows, 128 // self.resident)

    @property
    def stages(self) -> int:
        room = _HOPPER_SHARED_BYTES // self.resident - 1024 - self._outbox_bytes
        return min(_MOST_STAGES, room // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._outbox_bytes + self.stages * self._stage_bytes

    @property
    def _outbox_bytes(self) -> int:
        return self.consumers * self.box_rows * 128

    @property
    def _stage_bytes(self) -> int:
        return 2 * self.depth * (self.rows + self.columns) + _STAGE_OVERHEAD


Variant = Simt | Mma | Wgmma


@functools.cache
def product_kernel(variant: Variant, dtype: torch.dtype, index: torch.dtype) -> Kernel:
    defines = _number_types(dtype, index, 8) | {name.upper(): size for name, size in variant._asdict().items()}
    if isinstance(variant, Wgmma):
        defines |= {"STAGES": variant.stages, "BOX_ROWS": variant.box_rows}
        source, parameters = _HERE / "product_wgmma.cu", f"128s128s128s{PATTERN.size}si"
        return Kernel(source, "blocks_product_wgmma", parameters, defines, architectures=["sm_90a"], overlapping=True)
    name = "product_mma" if isinstance(variant, Mma) else "product"
    return Kernel(_HERE / f"{name}.cu", f"blocks_{name}", f"{PATTERN.size + PRODUCT.size}s", defines)


@functools.cache
def sampled_kernel(name: str, tile: tuple[int, int], width: int, dtype: torch.dtype, index: torch.dtype) -> Kernel:
    defines = _number_types(dtype, index, width) | {"HEIGHT": tile[0], "BREADTH": tile[1]}
    return Kernel(_HERE / f"{name}.cu", f"blocks_{name}", f"{PATTERN.size + SAMPLED.size}s", defines)


@functools.cache
def check_kernel(index: torch.dtype) -> Kernel:
    defines = number_types(torch.float32, index, 1)
    return Kernel(_HERE / "check.cu", "blocks_check", f"{PATTERN.size}s", defines, overlapping=True)


def _number_types(dtype: torch.dtype, index: torch.dtype, width: int) -> dict[str, object]:
    return number_types(dtype, index, width) | ({"HALF": HALVES[dtype]} if dtype in HALVES else {})


def kernel_variants() -> Iterator[Kernel]:
    """A sample, with every dtype of each kernel."""
    for number, dtype in enumerate(VALUE_DTYPES):
        index, width = INDEX_DTYPES[number % 2], 16 // dtype.itemsize
        yield product_kernel(Simt(8 >> number, width), dtype, index)
        yield sampled_kernel("sampled", (4, 4 >> number % 2), width, dtype, index)
    for number, (dtype, index) in enumerate(zip(HALVES, INDEX_DTYPES)):
        yield check_kernel(index)
        yield product_kernel(Mma(16, 4) if number else Mma(64, 1), dtype, index)
        yield sampled_kernel("sampled_mma", (16 << 2 * number, 32), 8, dtype, index)
        yield product_kernel(Wgmma(16, 16 << number, 16, 1, 2, 1, 4), dtype, index)
        yield product_kernel(Wgmma(128, 64, 1, 1 + number, 2, 1, 4), dtype, index)
