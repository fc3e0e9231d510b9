"""Times dense, stock 2:4 and our 2:4 linear layers side by side on a GPU, in float16, and checks their results.

python benchmarks/semi_structured.py [--json FILE]
"""

import argparse
import json
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from gpu_clock import ROTATED_BYTES, check, describe_machine, graph_timer, take_turns, wall_timer
from torch import Tensor
from torch.nn import functional as F

import impl

LARGE_WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (8192, 8192)]
SMALL_WEIGHT = (3072, 768)
ROWS = [1, 16, 64, 256, 1024, 8192]
SPEED_UP_TARGETS = {(1, 16): 1.55, (64, 256): 1.3, (1024, 8192): 1.3}
WORST_CASE_TARGET, EAGER_TARGET_US = 1.0, 30

CONVERTERS = {
    "dense": torch.clone,
    "stock": torch.sparse.to_sparse_semi_structured,
    "ours": impl.to_sparse_semi_structured,
}


def random_half(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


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
            check(f"{name} at {features} x {columns}, {rows} rows", F.linear(x, rotation[-1]), expected, 2e-3)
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
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The PyTorch API of SparseSemiStructuredTensor")
    torch.manual_seed(0)

    machine = describe_machine()
    print(f"{machine}; microseconds a call\n{'N':>6} {'K':>6} {'M':>5} " + "".join(f"{n:>9}" for n in CONVERTERS))
    eager = time_eager_call()
    layers = [case for weight in (*LARGE_WEIGHTS, SMALL_WEIGHT) for case in time_layers(*weight)]
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "layers": layers, "eager": eager}))
    return 0 if summarize(layers, eager) else 1


if __name__ == "__main__":
    sys.exit(main())
