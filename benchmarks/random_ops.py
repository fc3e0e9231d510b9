"""Hold torch's random ops against references that draw in another way, on many seeds. None may get a finding.

    python benchmarks/random_ops.py --seeds 20

A dropout that keeps 2% too few is checked beside them, and must be caught on every seed.
"""

import argparse
import sys
import tempfile

import torch
import torch.nn.functional as F

import opcheck


def dropped(x, p):
    if not 0 <= p < 1:
        raise ValueError("p is a rate")
    return x * (torch.rand(x.shape, device=x.device) >= p) / (1 - p)


def by_the_inverse_cdf(weights):
    totals = weights.double().cumsum(-1)
    if not (weights.isfinite().all() and (weights >= 0).all() and (totals[..., -1] > 0).all()):
        raise ValueError("these are no weights")
    return (totals <= torch.rand_like(totals[..., -1:]) * totals[..., -1:]).sum(-1, keepdim=True)


def by_a_threshold(p):
    if not ((p >= 0) & (p <= 1)).all():
        raise ValueError("these are no probabilities")
    return (torch.rand_like(p, dtype=torch.float64) < p).to(p.dtype)


def by_box_muller(mean, std):
    if not (std >= 0).all():
        raise ValueError("a deviation is not negative")
    radius, turn = torch.rand((2, *torch.broadcast_shapes(mean.shape, std.shape)), dtype=torch.float64)
    return (mean + std * (-2 * (-radius).log1p()).sqrt() * (2 * torch.pi * turn).cos()).to(mean.dtype)


def attention(q, k, v, dropout_p):
    weights = (q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1)
    return (dropped(weights, dropout_p) @ v.float()).to(q.dtype)


def dropout(x, p):
    return F.dropout(x, p)


def multinomial(weights):
    return torch.multinomial(weights, 1)


def torch_attention(q, k, v, dropout_p):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p)


def keeps_too_few(x, p):
    return x * (torch.rand(x.shape) < 0.98 * (1 - p)) / (1 - p)


# The op, its example, the reference, and whether the op is right.
CASES = {
    "dropout": (dropout, lambda: (torch.randn(16, 64), 0.25), dropped, True),
    "multinomial": (multinomial, lambda: (torch.randn(8, 32).softmax(-1),), by_the_inverse_cdf, True),
    "bernoulli": (torch.bernoulli, lambda: (torch.rand(16, 64),), by_a_threshold, True),
    "normal": (torch.normal, lambda: (torch.randn(16, 64), 0.5 + torch.rand(16, 64)), by_box_muller, True),
    "attention": (torch_attention, lambda: (*torch.randn(3, 2, 2, 8, 16), 0.25), attention, True),
    "2% too few": (keeps_too_few, lambda: (torch.randn(16, 64), 0.25), dropped, False),
}


def is_judged_rightly(name, seed):
    op, example, reference, is_right = CASES[name]
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        report = opcheck.check(op, example(), reference=reference, seed=seed, folder=folder, raise_exception=False)
    if not (as_it_should := report.ok if is_right else any(each.check == "distribution" for each in report.findings)):
        print(report)
    return as_it_should


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*CASES])
    parser.add_argument("--seeds", type=int, default=20)
    given, mistakes = parser.parse_args(), 0
    for name in given.names:
        right = sum(is_judged_rightly(name, seed) for seed in range(given.seeds))
        print(f"{name:12} {right} of {given.seeds} verdicts are right", flush=True)
        mistakes += given.seeds - right
    sys.exit(bool(mistakes))


if __name__ == "__main__":
    main()
