"""Times the forward and the input's gradient through a frozen bfloat16 weight, as in LoRA, by the wall clock."""

import sys
from functools import partial

import torch
from gpu_clock import check, describe_machine, meets, take_turns, wall_timer
from torch import Tensor
from torch.nn import functional as F
from wall_clock import print_header, print_row

import impl

WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (5120, 13824)]
TARGETS = {512: 0.8, 8192: 1.1}  # by rows
ROUNDS = 21  # at its power limit, the GPU's clock wanders by a tenth within a second


def step(x: Tensor, weight: Tensor, upstream: Tensor) -> Tensor:
    return torch.autograd.grad(F.linear(x, weight), x, upstream)[0]


def speed_up(features: int, columns: int, rows: int) -> float:
    new = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    dense, x, upstream = (
        impl.prune_2_4(new(features, columns)),
        new(rows, columns).requires_grad_(),
        new(rows, features),
    )
    weights = {"dense": dense, "ours": impl.to_sparse_semi_structured(dense)}
    steps = {name: partial(step, x, weight, upstream) for name, weight in weights.items()}
    check("the gradient", steps["ours"](), steps["dense"](), 5e-3)
    timers = {name: wall_timer(call, 100 if rows <= 512 else 40) for name, call in steps.items()}
    times = take_turns(timers, ROUNDS)
    print_row(f"{features} x {columns}", rows, times["dense"], times["ours"], f"{times['dense'] / times['ours']:.2f}x")
    return times["dense"] / times["ours"]


def main() -> int:
    print(f"{describe_machine()}; microseconds a step\n")
    torch.manual_seed(0)
    print_header("weight", "rows", "dense", "impl", "over dense")
    worst = {rows: min(speed_up(*weight, rows) for weight in WEIGHTS) for rows in TARGETS}
    verdicts = [meets(f"the worst at {rows} rows", worst[rows], target) for rows, target in TARGETS.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
