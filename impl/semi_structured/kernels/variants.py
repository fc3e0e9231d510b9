"""The shapes in which the two kernels are compiled."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from impl.cuda import Kernel
from impl.semi_structured.hardware import KERNEL_DTYPES
from impl.semi_structured.tiles import tile_columns

_HERE = Path(__file__).parent
_SHARED_PARAMETERS = (
    "PPPPqiiifi"  # values, metadata, y, bias and its stride, rows, features, columns, alpha, activation
)


class Mma(NamedTuple):
    """The definitions that mma.cu takes."""

    strips: int
    rows: int
    feature_warps: int
    row_warps: int
    depth_warps: int
    stages: int

    @property
    def block_features(self) -> int:
        return 16 * self.strips * self.feature_warps

    @property
    def block_rows(self) -> int:
        return self.rows * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.feature_warps * self.row_warps * self.depth_warps

    def shared_bytes(self, dtype: torch.dtype) -> int:
        return self.stages * self.depth_warps * tile_bytes(self, dtype)


class Wgmma(NamedTuple):
    """The definitions that wgmma.cu takes."""

    panels: int
    rows: int
    consumers: int
    stages: int
    overlap: int = 1

    @property
    def block_features(self) -> int:
        return 64 * self.panels * self.consumers

    @property
    def block_rows(self) -> int:
        return self.rows

    @property
    def threads(self) -> int:
        borrows_registers = self.panels * self.rows // 2 * self.consumers > 256
        return 128 * self.consumers + (128 if borrows_registers else 32)

    def shared_bytes(self, dtype: torch.dtype) -> int:
        return self.stages * (tile_bytes(self, dtype) + 16)  # and two barriers


def tile_bytes(variant: Mma | Wgmma, dtype: torch.dtype) -> int:
    """What a block loads for each tile of the depth: values, metadata and x."""
    return variant.block_features * (64 + tile_columns(dtype) // 8) + variant.block_rows * 128


@functools.lru_cache(maxsize=None, typed=True)
def kernel_for(variant: Mma | Wgmma, dtype: torch.dtype) -> Kernel:
    defines = {"DTYPE": KERNEL_DTYPES.index(dtype)} | {name.upper(): size for name, size in variant._asdict().items()}
    if isinstance(variant, Mma):
        return Kernel(_HERE / "mma.cu", "sparse_mma", f"Pq{_SHARED_PARAMETERS}ii", defines, overlapping=True)
    parameters = f"128s{_SHARED_PARAMETERS}iii"
    return Kernel(_HERE / "wgmma.cu", "sparse_wgmma", parameters, defines, architectures=["sm_90a"], overlapping=True)


def kernel_variants() -> list[Kernel]:
    return [
        kernel_for(variant, dtype)
        for variant in (Mma(2, 16, 1, 1, 4, 4), Wgmma(2, 128, 2, 6))
        for dtype in KERNEL_DTYPES
    ]
