"""The shapes in which the two kernels are compiled."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from impl.cuda import DeviceInfo, Kernel
from impl.semi_structured.epilogue import result_dtype
from impl.semi_structured.format import FLOAT8
from impl.semi_structured.hardware import KERNEL_DTYPES
from impl.semi_structured.tiles import tile_columns

_HERE = Path(__file__).parent
# values, metadata, y, bias and its stride; rows, features, columns; alpha, activation; the scales and their steps
_SHARED_PARAMETERS = "PPPPqiiifiPPii"
_OPERAND_DTYPES = (*KERNEL_DTYPES, FLOAT8)  # in the order of numbers.cuh
CUDA_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.int32: "int", torch.float32: "float"}
BOX_ROWS = 64  # as in wgmma.cu
_HOPPER_SHARED_BYTES = 228 * 1024  # of a multiprocessor; each block takes 1 KiB more than it asks for


class Mma(NamedTuple):
    """The definitions that mma.cu takes."""

    strips: int
    rows: int
    feature_warps: int
    row_warps: int
    teams: int
    stages: int

    @property
    def block_features(self) -> int:
        return 16 * self.strips * self.feature_warps

    @property
    def block_rows(self) -> int:
        return self.rows * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.feature_warps * self.row_warps * self.teams

    def shared_bytes(self, dtype: torch.dtype) -> int:
        return self.stages * self.teams * tile_bytes(self, dtype)

    def runs_on(self, gpu: DeviceInfo, dtype: torch.dtype) -> bool:
        return self.shared_bytes(dtype) <= gpu.shared_bytes


class Wgmma(NamedTuple):
    """The definitions that wgmma.cu takes."""

    panels: int
    rows: int
    consumers: int
    stages: int
    boxes: int = 0  # in the outbox through which a consumer stores 16-bit results

    @property
    def block_features(self) -> int:
        return 64 * self.panels * self.consumers

    @property
    def block_rows(self) -> int:
        return self.rows

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def shared_bytes(self, dtype: torch.dtype) -> int:
        outboxes = self.consumers * self.boxes * BOX_ROWS * 128
        return self.stages * (tile_bytes(self, dtype) + 16) + outboxes  # a stage has two barriers

    def runs_on(self, gpu: DeviceInfo, dtype: torch.dtype) -> bool:
        return gpu.capability == (9, 0) and self.shared_bytes(dtype) <= gpu.shared_bytes

    def resident(self, dtype: torch.dtype) -> int:
        """How many blocks share a multiprocessor, if each thread is to have 64 registers or more."""
        return max(1, min(_HOPPER_SHARED_BYTES // (self.shared_bytes(dtype) + 1024), 1024 // self.threads))

    @property
    def can_transpose(self) -> bool:
        """Whether it has the registers to expand the weight into, and enough rows to be worth that."""
        has_registers = self.consumers == 1 or (self.consumers == 2 and self.resident(torch.float16) == 1)
        return self.panels == 1 and has_registers and self.rows >= 32

    @property
    def can_promote(self) -> bool:
        """Whether it has the registers for short sums beside the totals, and the stages to hold two tiles at a time."""
        return self.panels == 1 and self.stages > 4

    def can_split(self, split: int) -> bool:
        """Whether the ring has room for every block's sums of one block's share, in runs of 32 rows."""
        runs = self.panels * self.rows // 32
        sum_bytes = -(-runs // split) * split * 32 * 64 * self.consumers * 4
        return self.rows % 32 == 0 and sum_bytes <= self.stages * tile_bytes(self, torch.float16)


MMA_VARIANTS = (  # one for few features, then by rows
    Mma(strips=1, rows=16, feature_warps=1, row_warps=1, teams=8, stages=4),
    Mma(strips=2, rows=8, feature_warps=1, row_warps=1, teams=4, stages=6),
    Mma(strips=2, rows=16, feature_warps=1, row_warps=1, teams=4, stages=6),
    Mma(strips=2, rows=32, feature_warps=1, row_warps=1, teams=4, stages=3),
    Mma(strips=4, rows=64, feature_warps=2, row_warps=2, teams=1, stages=3),
)
WGMMA_VARIANTS = (
    Wgmma(panels=1, rows=16, consumers=1, stages=14),
    Wgmma(panels=1, rows=32, consumers=1, stages=12),
    Wgmma(panels=1, rows=64, consumers=1, stages=8),
    Wgmma(panels=1, rows=128, consumers=1, stages=10),
    Wgmma(panels=1, rows=32, consumers=2, stages=12),
    Wgmma(panels=1, rows=64, consumers=2, stages=12),
    Wgmma(panels=1, rows=96, consumers=2, stages=10),
    Wgmma(panels=1, rows=128, consumers=2, stages=8),
    Wgmma(panels=1, rows=192, consumers=2, stages=6),
    Wgmma(panels=1, rows=128, consumers=3, stages=7),
    Wgmma(panels=1, rows=256, consumers=2, stages=4, boxes=2),
    Wgmma(panels=1, rows=256, consumers=2, stages=5, boxes=1),
    Wgmma(panels=2, rows=160, consumers=2, stages=5),
)


def tile_bytes(variant: Mma | Wgmma, dtype: torch.dtype) -> int:
    """What a block loads for each tile of the depth: values, metadata and x."""
    return variant.block_features * (64 + tile_columns(dtype) // 8) + variant.block_rows * 128


@functools.lru_cache(maxsize=None, typed=True)
def kernel_for(
    variant: Mma | Wgmma, dtype: torch.dtype, out_dtype: torch.dtype, transposed: bool = False, promotes: bool = False
) -> Kernel:
    defines = {"DTYPE": _OPERAND_DTYPES.index(dtype), "RESULT": CUDA_TYPES[out_dtype], "PROMOTES": promotes}
    defines |= {name.upper(): size for name, size in variant._asdict().items()}
    if isinstance(variant, Mma):
        source, name, parameters = "mma.cu", "sparse_mma", f"Pq{_SHARED_PARAMETERS}"
        architectures = ["sm_89" if dtype == FLOAT8 else "sm_80", "sm_90a"]
    else:
        source, name, parameters = "wgmma.cu", "sparse_wgmma", f"128s{_SHARED_PARAMETERS}i128s"
        architectures = ["sm_90a"]
        defines |= {"RESIDENT": variant.resident(dtype), "TRANSPOSED": transposed}
        if out_dtype.itemsize != 2:
            defines["BOXES"] = 0
    return Kernel(_HERE / source, name, parameters, defines, architectures=architectures, overlapping=True)


def kernel_variants() -> list[Kernel]:
    """Every variant for halves and int8. For float8 and the transposed product, a sample."""
    variants = (*MMA_VARIANTS, *WGMMA_VARIANTS)
    return [
        *(kernel_for(variant, dtype, result_dtype(dtype)) for variant in variants for dtype in KERNEL_DTYPES),
        kernel_for(WGMMA_VARIANTS[1], torch.float16, torch.float16, transposed=True),
        kernel_for(WGMMA_VARIANTS[-2], torch.bfloat16, torch.bfloat16, transposed=True),
        kernel_for(MMA_VARIANTS[0], FLOAT8, torch.float32, promotes=True),
        kernel_for(WGMMA_VARIANTS[0], FLOAT8, torch.float16, promotes=True),
        kernel_for(WGMMA_VARIANTS[-2], FLOAT8, torch.bfloat16, promotes=True),
        kernel_for(WGMMA_VARIANTS[-3], FLOAT8, torch.bfloat16),
    ]
