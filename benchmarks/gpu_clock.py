"""Times contenders in turns on a GPU: in a CUDA graph, which leaves out the host, or by the wall clock."""

import random
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

ROUNDS = 11
ROTATED_BYTES = 400e6  # several times the L2 of any GPU

Call = Callable[[], object]
Timer = Callable[[], float]


def describe_machine() -> str:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def check(name: str, got: Tensor, expected: Tensor, limit: float) -> None:
    error = ((got.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error < limit:
        sys.exit(f"{name} is wrong: relative error {error:.2g}")


def take_turns(timers: dict[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """Median microseconds. The contenders take turns, so that they share the GPU's clock and temperature.

    The order changes with each round, because a GPU at its power limit slows down some time after the work that
    drew the power.
    """
    orders = [random.sample(list(timers), len(timers)) for _ in range(1 + rounds)]
    results = [{name: timers[name]() for name in order} for order in orders]
    return {name: median(times[name] for times in results[1:]) for name in timers}


def graph_timer(calls: list[Call]) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return timer


def wall_timer(call: Call, repeats: int) -> Timer:
    def timer() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    return timer


def meets(label: str, ratio: float, target: float) -> bool:
    print(f"{label}: {ratio:.2f}x, target {target:.2f}x{'' if ratio >= target else ', MISSED'}", flush=True)
    return ratio >= target
