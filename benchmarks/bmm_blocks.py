"""Times the block-sparse `impl.bmm` beside torch's Triton kernel and dense cuBLAS in a CUDA graph, and checks it.

Operands are bfloat16. Square blocks lie at random places, the same count in each matrix.
"""

import sys
import warnings
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import torch
from gpu_clock import check, describe_machine, graph_timer, meets, take_turns
from torch import Tensor
from torch.sparse._triton_ops import bsr_dense_mm
from wall_clock import print_header, print_row

import impl


class Case(NamedTuple):
    shape: tuple[int, int, int, int]  # B, M, K, N
    block: int
    share: float  # of the blocks that are stored


def cases(shapes: list[tuple[int, int, int, int]], shares: list[float]) -> list[Case]:
    return [Case(*case) for case in product(shapes, [16, 32, 64, 128], shares)]


MAIN = cases([(1, 4096, 4096, 4096), (32, 2048, 2048, 128)], [0.05, 0.25, 0.5])
OTHERS = cases([(1, 11008, 4096, 512), (12, 4096, 4096, 64), (4, 1024, 3072, 768), (1, 8192, 8192, 16)], [0.1, 0.35])
FASTER_THAN_DENSE = [(128, 0.5), (64, 0.25)]  # block, share
MEAN_TARGET, WORST_TARGET = 2.0, 1.0
CALLS = 8  # in a graph


def operands(case: Case) -> tuple[Tensor, Tensor]:
    """The sparse operand, still with its zeros, and the dense one."""
    (batch, rows, depth, columns), block, share = case
    places = rows // block * (depth // block)
    stored = torch.rand(batch, places, device="cuda").argsort() < round(share * places)
    mask = stored.view(batch, rows // block, -1).repeat_interleave(block, 1).repeat_interleave(block, 2)
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    return random(batch, rows, depth) * mask, random(batch, depth, columns)


def compare(case: Case) -> dict[str, float]:
    matrices, dense = operands(case)
    sparse = impl.to_sparse_bsr(matrices, case.block)
    calls = {
        "dense": partial(torch.bmm, matrices, dense),
        "Triton": partial(bsr_dense_mm, sparse, dense),
        "impl": partial(impl.bmm, sparse, dense),
    }
    expected = matrices.float() @ dense.float()
    for name, call in calls.items():
        check(f"{name} on {case}", call(), expected, 4e-3)
    times = take_turns({name: graph_timer([call] * CALLS) for name, call in calls.items()})
    speed_ups = (f"{times[peer] / times['impl']:.2f}x" for peer in ("dense", "Triton"))
    print_row(" x ".join(map(str, case.shape)), case.block, f"{case.share:.0%}", *times.values(), *speed_ups)
    return times


def main() -> int:
    warnings.filterwarnings("ignore", "Sparse|bsr_dense_addmm uses non-optimal")
    print(f"{describe_machine()}; microseconds a call\n")
    torch.manual_seed(0)
    print_header("B x M x K x N", "block", "stored", "dense", "Triton", "impl", "over dense", "over Triton")
    times = {case: compare(case) for case in (*MAIN, *OTHERS)}
    main_ratios, other_ratios = (
        [times[case]["Triton"] / times[case]["impl"] for case in group] for group in (MAIN, OTHERS)
    )
    print(f"other shapes, over Triton: {geometric_mean(other_ratios):.2f}x")
    verdicts = [
        meets("other shapes, the worst", min(other_ratios), WORST_TARGET),
        meets("the main cases, over Triton", geometric_mean(main_ratios), MEAN_TARGET),
        meets("the main cases, the worst", min(main_ratios), WORST_TARGET),
    ]
    for case in MAIN:
        if (case.block, case.share) in FASTER_THAN_DENSE:
            verdicts.append(meets(f"{case}, over dense", times[case]["dense"] / times[case]["impl"], 1.0))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
