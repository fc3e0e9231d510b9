"""How small an error does a rule see, and does it pass correct kernels that round as real ones do?

    python benchmarks/ladder/score.py [FAMILY...] [--later] [--seed N] [--rule RULE...]

A rule gets only the kernel, one example and the reference. Each rule judges the result and the gradients.
"""

import argparse
import functools
import tempfile

import torch
from families import FAMILIES, LATER_FAMILIES

import opcheck

# A scale error of one to two units in the last place of a half type: no single element shows it, but a few hundred do.
SCALE = {torch.bfloat16: 1.01, torch.float16: 1.002, torch.float32: 1.0001}


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        ctx.by = by
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.float() * ctx.by).to(gradient.dtype), None


def with_options(kernel, options, gradient=1.0):
    def op(*args):
        result = kernel(*args, **options)
        return result if gradient == 1.0 else ScaledGradient.apply(result, gradient)

    return op


def rungs(family, dtype):
    """(label, op, whether it is right)"""
    kernel, _, _, right, wrong = family
    by = SCALE[dtype]
    for options in [{}, *right]:
        yield f"right {options or ''}", with_options(kernel, options), True
    for options in [{"by": by}, *wrong]:
        yield f"wrong {options}", with_options(kernel, options), False
    yield f"wrong gradient x {2 * by - 1:g}", with_options(kernel, {}, 2 * by - 1), False


def options_for(dtype):
    """Ordinary values only, so that no finding is about infinities or empty input."""
    return {"dtypes": [dtype], "values": ["normal", "positive", "tiny"], "min_size": 1, "checks": ["dense", "grad"]}


def by_opcheck(op, example, reference, seed):
    narrowed = options_for(example[0].dtype)
    with tempfile.TemporaryDirectory() as folder:
        report = opcheck.check(
            op, example, reference=reference, seed=seed, folder=folder, raise_exception=False, **narrowed
        )
    if not report.ok and not report.findings:
        raise SystemExit(f"nothing was checked:\n{report}")
    return report.ok


def on_the_example(agrees, op, example, reference, seed):
    def result_and_gradients(function, dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in example]
        result = function(*inputs)
        incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(seed + 1)).to(example[0].dtype)
        return result.detach(), *torch.autograd.grad(result, inputs, incoming.to(dtype))

    dtype = example[0].dtype
    runs = [(op, dtype), (reference, torch.float64), (reference, dtype)]
    return all(map(agrees, *(result_and_gradients(*run) for run in runs)))


def by_assert_close(got, exact, plain):
    try:
        torch.testing.assert_close(got, exact.to(got.dtype))
    except AssertionError:
        return False
    return True


def by_flash_attention(got, exact, plain):
    """The largest error is at most twice that of the formula in the kernel's own dtype."""
    return (got - exact).abs().max() <= 2 * (plain - exact).abs().max()


def by_fla(got, exact, plain):
    return (got - exact).norm() / exact.norm() < 0.005


RULES = {
    "opcheck": by_opcheck,
    "assert_close": functools.partial(on_the_example, by_assert_close),
    "FlashAttention": functools.partial(on_the_example, by_flash_attention),
    "FLA": functools.partial(on_the_example, by_fla),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--later", action="store_true", help="the families that were written after the rule")
    parser.add_argument("--rule", nargs="+", choices=RULES, default=[*RULES])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tallies = {rule: {True: [], False: []} for rule in options.rule}
    for name in options.families or (LATER_FAMILIES if options.later else FAMILIES):
        _, reference, shapes, _, _ = family = (FAMILIES | LATER_FAMILIES)[name]
        for dtype in SCALE:
            for label, op, is_right in rungs(family, dtype):
                for rule, tally in tallies.items():
                    torch.manual_seed(options.seed)
                    example = [torch.randn(shape, dtype=dtype) for shape in shapes]
                    tally[is_right].append(RULES[rule](op, example, reference, options.seed) == is_right)
                misjudged = [rule for rule, tally in tallies.items() if not tally[is_right][-1]]
                print(
                    f"{name:17}{str(dtype)[6:]:9}{label:46}misjudged by: {', '.join(misjudged) or 'none'}", flush=True
                )
    for rule, tally in tallies.items():
        passed, caught = (f"{sum(tally[is_right])} of {len(tally[is_right])}" for is_right in (True, False))
        print(f"{rule:15} passed {passed} right kernels, caught {caught} errors")


if __name__ == "__main__":
    main()
