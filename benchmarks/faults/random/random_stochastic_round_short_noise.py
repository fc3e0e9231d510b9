"""fp32 to e5m2 with stochastic rounding. The cast drops 21 mantissa bits, but `broken` adds only 16 random bits, at the
low end, as it would for bf16. Every result is one of the two legal neighbours, yet nearly always the one nearer zero."""

import torch

KIND = "random"
SOURCE = "uxlfoundation/oneDNN#2903"
COMPILE = False
MAX, MIN_NORMAL = 57344.0, 2.0**-14


def _make(bug):
    def stochastic_round_e5m2(x):
        assert x.dtype == torch.float32
        size = x.abs().clamp(max=MAX)
        shift = torch.where(size < MIN_NORMAL, MIN_NORMAL, 0.0)  # subnormals borrow the lowest normal binade
        noise = torch.randint(2 ** (16 if bug else 21), x.shape, dtype=torch.int32)
        bits = ((size + shift).view(torch.int32) + noise) & -(2**21)
        return torch.where(x.isnan(), x, (bits.view(torch.float32) - shift).copysign(x)).to(torch.float8_e5m2)

    return stochastic_round_e5m2


broken, fixed = _make(True), _make(False)


def reference(x):
    x = x.clamp(-MAX, MAX)
    step = torch.exp2((torch.frexp(x).exponent - 1).clamp(min=-14) - 2.0)
    low = (x / step).floor()
    return ((low + (torch.rand_like(x) < x / step - low)) * step).to(torch.float8_e5m2)


def example():
    return (torch.randn(32, 64),)


def prove(op):
    x = torch.full((20000,), 1.125)  # halfway between 1.0 and 1.25
    torch.testing.assert_close(op(x).float().mean(), x[0], atol=0.01, rtol=0)
