"""Times dense, stock 2:4 and our 2:4 linear layers side by side on a GPU, in float16, and checks their results.

python benchmarks/semi_structured.py [--json FILE] [--skip-mlp]
"""

import argparse
import copy
import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import impl

LARGE_WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (8192, 8192)]
SMALL_WEIGHT = (3072, 768)
ROWS = [1, 16, 64, 256, 1024, 8192]
MLP_ROWS = [16, 256, 4096]
ROTATED_BYTES = 400e6  # eight times an H100's L2
ROUNDS = 7
SPEED_UP_TARGETS = {(1, 16): 1.55, (64, 256): 1.3, (1024, 8192): 1.3}
WORST_CASE_TARGET, EAGER_TARGET_US = 1.0, 30

CONVERTERS = {
    "dense": torch.clone,
    "stock": torch.sparse.to_sparse_semi_structured,
    "ours": impl.to_sparse_semi_structured,
}
Call = Callable[[], object]


def random_half(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def check(name: str, got: Tensor, expected: Tensor) -> None:
    error = ((got.float() - expected).norm() / expected.norm()).item()
    if not error < 2e-3:
        sys.exit(f"{name} is wrong: relative error {error:.2g}")


def take_turns(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Median microseconds. The contenders alternate, so that they share the GPU's clock and temperature."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(1 + ROUNDS)]
    return {name: median(times[name] for times in rounds[1:]) for name in timers}


def graph_timer(calls: list[Call]) -> Callable[[], float]:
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


def wall_timer(call: Call, repeats: int) -> Callable[[], float]:
    def timer() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    return timer


def linear_after_other_work(x: Tensor, weight: Tensor, scratch: Tensor) -> Tensor:
    scratch.zero_()
    return F.linear(x, weight)


def time_layers(features: int, columns: int) -> list[dict]:
    """Graph time of a call. "apart" puts a tiny stock kernel before each, so that ours cannot overlap one another."""
    dense, scratch = impl.prune_2_4(random_half(features, columns)), random_half(1)
    copies = round(ROTATED_BYTES / (dense.nbytes * 9 / 16))
    weights = {name: [convert(dense) for _ in range(copies)] for name, convert in CONVERTERS.items()}
    results = []
    for rows in ROWS:
        x = random_half(rows, columns)
        expected = F.linear(x.float(), dense.float())
        for name, rotation in weights.items():
            check(f"{name} at {features} x {columns}, {rows} rows", F.linear(x, rotation[-1]), expected)
        calls = {name: [partial(F.linear, x, w) for w in rotation] for name, rotation in weights.items()}
        for name in ("dense", "ours"):
            calls[f"{name} apart"] = [partial(linear_after_other_work, x, w, scratch) for w in weights[name]]
        times = take_turns({name: graph_timer(rotation) for name, rotation in calls.items()})
        results.append({"features": features, "columns": columns, "rows": rows, **times})
        show(f"{features:6} {columns:6} {rows:5}", times)
    return results


def time_eager_call() -> dict[str, float]:
    dense, x = impl.prune_2_4(random_half(*SMALL_WEIGHT)), random_half(1, SMALL_WEIGHT[1])
    calls = {name: partial(F.linear, x, convert(dense)) for name, convert in CONVERTERS.items()}
    times = take_turns({name: wall_timer(call, 100 if name == "stock" else 2000) for name, call in calls.items()})
    show("eager 3072 x 768", times)
    return times


class MlpBlock(nn.Module):
    def __init__(self, width: int = 4096, hidden: int = 14336) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


@torch.no_grad()
def time_mlp() -> list[dict]:
    """Wall time of a block, and its time in a CUDA graph. Its two weights together are larger than L2."""
    with torch.device("cuda"):
        reference = MlpBlock().half().float()
    for layer in (reference.up, reference.down):
        layer.weight.copy_(impl.prune_2_4(layer.weight))
    blocks = {name: copy.deepcopy(reference).half() for name in CONVERTERS}
    for name, block in blocks.items():
        for layer in (block.up, block.down):
            layer.weight = nn.Parameter(CONVERTERS[name](layer.weight.detach()), requires_grad=False)
    results = []
    for rows in MLP_ROWS:
        x = random_half(rows, 4096)
        torch.compiler.reset()
        for mode, wrap in (("eager", lambda block: block), ("compiled", partial(torch.compile, fullgraph=True))):
            calls = {name: partial(wrap(block), x) for name, block in blocks.items()}
            for name, call in calls.items():
                check(f"{name} {mode} MLP, {rows} rows", call(), reference(x.float()))
            times = take_turns({name: wall_timer(call, 20) for name, call in calls.items()})
            results.append({"rows": rows, "mode": mode, **times})
            show(f"MLP {mode:8} {rows:6}", times)
        times = take_turns({name: graph_timer([partial(block, x)] * 4) for name, block in blocks.items()})
        results.append({"rows": rows, "mode": "graph", **times})
        show(f"MLP {'graph':8} {rows:6}", times)
    return results


def show(label: str, times: dict[str, float]) -> None:
    columns = "".join(f"{times[name]:9.1f}" for name in CONVERTERS)
    print(f"{label:20}{columns}{times['dense'] / times['ours']:8.2f}x", flush=True)


def summarize(layers: list[dict], eager: dict[str, float]) -> bool:
    """Prints the speed-ups over dense on the large weights. Returns whether every target holds."""
    large = [case for case in layers if (case["features"], case["columns"]) in LARGE_WEIGHTS]
    ratios = [("dense", "stock"), ("dense", "ours"), ("dense apart", "ours apart")]
    lines = [
        (f"{rows[0]} and {rows[1]} rows", geometric_mean, [case for case in large if case["rows"] in rows], target)
        for rows, target in SPEED_UP_TARGETS.items()
    ]
    holds = eager["ours"] <= EAGER_TARGET_US
    print(f"\n{'over dense':20}{'stock':>9}{'ours':>9}{'apart':>9}{'target':>9}")
    for label, combine, cases, target in [*lines, ("worst case", min, large, WORST_CASE_TARGET)]:
        speed_ups = [combine(case[peer] / case[name] for case in cases) for peer, name in ratios]
        holds &= speed_ups[1] >= target
        print(f"{label:20}" + "".join(f"{value:8.2f}x" for value in (*speed_ups, target)))
    print(f"{'eager call, us':20}{eager['stock']:9.1f}{eager['ours']:9.1f}{EAGER_TARGET_US:18}")
    print("Every target holds." if holds else "A target is missed.")
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the times, for semi_structured_plot.py")
    parser.add_argument("--skip-mlp", action="store_true", help="leave out the MLP block, which has to be compiled")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    warnings.filterwarnings("ignore", "The PyTorch API of SparseSemiStructuredTensor")
    torch.manual_seed(0)

    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"{machine}; microseconds a call\n{'N':>6} {'K':>6} {'M':>5} " + "".join(f"{n:>9}" for n in CONVERTERS))
    eager = time_eager_call()
    layers = [case for weight in (*LARGE_WEIGHTS, SMALL_WEIGHT) for case in time_layers(*weight)]
    mlp = [] if options.skip_mlp else time_mlp()
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "layers": layers, "eager": eager, "mlp": mlp}))
    return 0 if summarize(layers, eager) else 1


if __name__ == "__main__":
    sys.exit(main())
