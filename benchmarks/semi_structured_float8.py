"""Times `impl.scaled_linear` beside dense float8 and cuSPARSELt in a CUDA graph, and measures their errors.

Dense is the faster of `torch._scaled_mm` with one scale a tensor and with row scales. cuSPARSELt gets its best
algorithm for each shape, no scales, and the layout of result that it prefers. It sums as `fast_accum=True` does.
The same weights are also timed in bfloat16, with many rows.
"""

import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch
from gpu_clock import ROTATED_BYTES, Timer, check, describe_machine, graph_timer, meets, take_turns
from torch import Tensor
from wall_clock import print_header, print_row

import impl

FLOAT8, RESULT = torch.float8_e4m3fn, torch.bfloat16
WEIGHTS = [(14336, 4096), (4096, 14336), (6144, 4096), (8192, 8192), (18944, 3584)]
ROWS = [16, 256, 4096]
OVER_DENSE_TARGET, OVER_CUSPARSELT_TARGET, ERROR_TARGET = 1.3, 1.0, 4
ROUNDS = 21  # at its power limit, the GPU's clock wanders by several percent


def best_cusparselt(x: Tensor, weights: list[Tensor], expected: Tensor) -> Timer:
    """The faster of what the library's own search picks, split-K included, and each algorithm by itself."""
    out_dtype = RESULT if x.dtype == FLOAT8 else None
    *found, algorithms = torch._C._cusparselt.mm_search(weights[0], x.t(), None, None, out_dtype, False)
    choices = [dict(zip(("alg_id", "split_k", "split_k_mode"), found))] + [{"alg_id": i} for i in range(algorithms)]
    products = [partial(torch._cslt_sparse_mm, dense_B=x.t(), out_dtype=out_dtype, **choice) for choice in choices]
    best = min(products, key=lambda product: graph_timer([partial(product, w) for w in weights[:6]])())
    check("cuSPARSELt", best(weights[0]).t(), expected, 1e-2)
    return graph_timer([partial(best, w) for w in weights])


def rotations(dense: Tensor, *converters: Callable[[Tensor], Tensor]) -> list[list[Tensor]]:
    copies = max(6, round(ROTATED_BYTES / (dense.nbytes * 5 / 8)))
    return [[convert(dense) for _ in range(copies)] for convert in converters]


def time_float8(features: int, columns: int) -> list[dict[str, float]]:
    dense = impl.prune_2_4(torch.randn(features, columns, device="cuda")).to(FLOAT8)
    plain, ours, theirs = rotations(dense, torch.clone, impl.to_sparse_semi_structured, torch._cslt_compress)
    one, weight_scale = torch.ones((), device="cuda"), torch.rand(features, device="cuda") + 0.5
    results = []
    for rows in ROWS:
        x, x_scale = torch.randn(rows, columns, device="cuda").to(FLOAT8), torch.rand(rows, 1, device="cuda") + 0.5
        sums = x.float() @ dense.float().t()
        scaled = partial(torch._scaled_mm, x, out_dtype=RESULT)
        calls = {
            "tensor scales": [partial(scaled, w.t(), one, one) for w in plain],
            "row scales": [partial(scaled, w.t(), x_scale, weight_scale[None]) for w in plain],
            "impl": [partial(impl.scaled_linear, x, w, x_scale, weight_scale) for w in ours],
            "fast_accum": [partial(impl.scaled_linear, x, w, x_scale, weight_scale, fast_accum=True) for w in ours],
        }
        for name, rotation in calls.items():
            check(name, rotation[0](), sums if name == "tensor scales" else sums * x_scale * weight_scale, 3e-3)
        timers = {name: graph_timer(rotation) for name, rotation in calls.items()}
        times = take_turns(timers | {"cuSPARSELt": best_cusparselt(x, theirs, sums)}, ROUNDS)
        times["dense"] = min(times["tensor scales"], times["row scales"])
        print_row(
            f"{features} x {columns}", rows, *(times[name] for name in ("dense", "impl", "cuSPARSELt", "fast_accum"))
        )
        results.append(times)
    return results


def time_bfloat16(features: int, columns: int) -> dict[str, float]:
    dense = impl.prune_2_4(torch.randn(features, columns, device="cuda", dtype=RESULT))
    ours, theirs = rotations(dense, impl.to_sparse_semi_structured, torch._cslt_compress)
    x = torch.randn(ROWS[-1], columns, device="cuda", dtype=RESULT)
    sums = x.float() @ dense.float().t()
    check("impl", impl.linear(x, ours[0]), sums, 3e-3)
    timers = {
        "cuSPARSELt": best_cusparselt(x, theirs, sums),
        "impl": graph_timer([partial(impl.linear, x, w) for w in ours]),
    }
    times = take_turns(timers, ROUNDS)
    print_row(f"{features} x {columns}", *times.values())
    return times


def error_over_dense(draw: Callable[..., Tensor], columns: int, rows: int) -> float:
    """Of a float32 result with 512 features, against float64 on the same operands."""
    x, dense = (
        draw(rows, columns, device="cuda").to(FLOAT8),
        impl.prune_2_4(draw(512, columns, device="cuda")).to(FLOAT8),
    )
    exact, one = x.double() @ dense.double().t(), torch.ones((), device="cuda")
    ours = partial(impl.scaled_linear, x, impl.to_sparse_semi_structured(dense), one, one, out_dtype=torch.float32)
    results = torch._scaled_mm(x, dense.t(), one, one, out_dtype=torch.float32), ours(), ours(fast_accum=True)
    errors = [float((result - exact).norm() / exact.norm()) for result in results]
    print_row(draw.__name__, columns, rows, *(f"{error:.2e}" for error in errors))
    return errors[1] / errors[0]


def speed_up(cases: list[dict[str, float]], name: str, peer: str) -> float:
    return geometric_mean(case[peer] / case[name] for case in cases)


def main() -> int:
    print(f"{describe_machine()}; relative errors, then microseconds a call\n")
    torch.manual_seed(0)
    print_header("operands", "K", "rows", "dense", "impl", "fast_accum")
    errors = [
        error_over_dense(draw, *sizes) for draw in (torch.randn, torch.rand) for sizes in ((4096, 16), (14336, 4096))
    ]
    print_header("float8 weight", "rows", "dense", "impl", "cuSPARSELt", "fast_accum")
    float8 = [time_float8(*shape) for shape in WEIGHTS]
    print_header("bfloat16 weight", "cuSPARSELt", "impl")
    bfloat16 = [time_bfloat16(*shape) for shape in WEIGHTS]

    every_case, many_rows = [case for cases in float8 for case in cases], [cases[-1] for cases in float8]
    print(f"the worst error over dense's: {max(errors):.2f}x, at most {ERROR_TARGET}x")
    print(f"fast_accum over dense: {speed_up(every_case, 'fast_accum', 'dense'):.2f}x")
    print(f"fast_accum over cuSPARSELt: {speed_up(every_case, 'fast_accum', 'cuSPARSELt'):.2f}x")
    verdicts = [
        max(errors) <= ERROR_TARGET,
        meets("impl over dense", speed_up(every_case, "impl", "dense"), OVER_DENSE_TARGET),
        meets(
            "fast_accum over cuSPARSELt, many rows",
            speed_up(many_rows, "fast_accum", "cuSPARSELt"),
            OVER_CUSPARSELT_TARGET,
        ),
        meets("bfloat16 over cuSPARSELt, many rows", speed_up(bfloat16, "impl", "cuSPARSELt"), OVER_CUSPARSELT_TARGET),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
