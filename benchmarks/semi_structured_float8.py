"""Times `impl.scaled_linear` beside dense float8 and cuSPARSELt in a CUDA graph, and checks their results.

Dense is the faster of `torch._scaled_mm` with one scale a tensor and with row scales. cuSPARSELt gets its best
algorithm for each shape, no scales, and the layout of result that it prefers.
"""

import sys
from functools import partial
from statistics import geometric_mean

import torch
from gpu_clock import ROTATED_BYTES, Timer, check, describe_machine, graph_timer, meets, take_turns
from torch import Tensor
from wall_clock import print_header, print_row

import impl

FLOAT8, RESULT = torch.float8_e4m3fn, torch.bfloat16
MAIN = "Llama-3-8B's MLP"
WEIGHTS = {
    MAIN: [(14336, 4096), (4096, 14336)],
    "other weights": [(6144, 4096), (8192, 8192), (18944, 3584)],
}
ROWS = [16, 256, 4096]
TARGETS = {"dense": 1.35, "cuSPARSELt": 1.0}  # for the main weights
ROUNDS = 21  # at its power limit, the GPU's clock wanders by several percent


def best_cusparselt(x: Tensor, weights: list[Tensor], expected: Tensor) -> Timer:
    """The faster of what the library's own search picks, split-K included, and each algorithm by itself."""
    *found, algorithms = torch._C._cusparselt.mm_search(weights[0], x.t(), None, None, RESULT, False)
    choices = [dict(zip(("alg_id", "split_k", "split_k_mode"), found))] + [{"alg_id": i} for i in range(algorithms)]
    products = [partial(torch._cslt_sparse_mm, dense_B=x.t(), out_dtype=RESULT, **choice) for choice in choices]
    best = min(products, key=lambda product: graph_timer([partial(product, w) for w in weights[:6]])())
    check("cuSPARSELt", best(weights[0]).t(), expected, 1e-2)
    return graph_timer([partial(best, w) for w in weights])


def time_weight(features: int, columns: int) -> list[dict[str, float]]:
    dense = impl.prune_2_4(torch.randn(features, columns, device="cuda")).to(FLOAT8)
    copies = max(6, round(ROTATED_BYTES / (dense.nbytes * 5 / 8)))
    plain, ours, theirs = (
        [convert(dense) for _ in range(copies)]
        for convert in (torch.clone, impl.to_sparse_semi_structured, torch._cslt_compress)
    )
    one, weight_scale = torch.ones((), device="cuda"), torch.rand(features, device="cuda") + 0.5
    results = []
    for rows in ROWS:
        x, x_scale = torch.randn(rows, columns, device="cuda").to(FLOAT8), torch.rand(rows, 1, device="cuda") + 0.5
        sums = x.float() @ dense.float().t()
        scaled = partial(torch._scaled_mm, x, out_dtype=RESULT)
        calls = {
            "tensor scales": [partial(scaled, w.t(), one, one) for w in plain],
            "row scales": [partial(scaled, w.t(), x_scale, weight_scale[None]) for w in plain],
            "ours": [partial(impl.scaled_linear, x, w, x_scale, weight_scale) for w in ours],
        }
        for name, rotation in calls.items():
            check(name, rotation[0](), sums if name == "tensor scales" else sums * x_scale * weight_scale, 3e-3)
        timers = {name: graph_timer(rotation) for name, rotation in calls.items()}
        times = take_turns(timers | {"cuSPARSELt": best_cusparselt(x, theirs, sums)}, ROUNDS)
        times["dense"] = min(times["tensor scales"], times["row scales"])
        cells = times["dense"], times["cuSPARSELt"], times["ours"], f"{times['dense'] / times['ours']:.2f}x"
        print_row(f"{features} x {columns}", rows, *cells)
        results.append(times)
    return results


def main() -> int:
    print(f"{describe_machine()}; microseconds a call\n")
    torch.manual_seed(0)
    print_header("weight", "rows", "dense", "cuSPARSELt", "impl", "over dense")
    groups = {label: [case for shape in shapes for case in time_weight(*shape)] for label, shapes in WEIGHTS.items()}
    verdicts = []
    for label, cases in groups.items():
        for peer, target in TARGETS.items():
            ratio = geometric_mean(case[peer] / case["ours"] for case in cases)
            if label == MAIN:
                verdicts.append(meets(f"{label}, over {peer}", ratio, target))
            else:
                print(f"{label}, over {peer}: {ratio:.2f}x")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
