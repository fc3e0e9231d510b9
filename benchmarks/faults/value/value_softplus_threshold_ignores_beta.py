"""Softplus with a keyword-only sharpness `beta`. `broken` switches to the identity when x, not beta * x, passes the
threshold, so it is wrong for a small beta with x above 20, and overflows for a large beta."""

import torch
import torch.nn.functional as F

SOURCE = None
THRESHOLD = 20.0


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(x, beta):
    _floats(x)
    _require(1e-3 <= beta <= 1e3, "beta out of range")


def _make(faulty):
    def softplus(x, *, beta=1.0):
        _check(x, beta)
        wide = _wide(x)
        linear = (wide if faulty else wide * beta) > THRESHOLD
        curve = (torch.where(linear, 0, wide) * beta).exp().log1p() / beta
        return torch.where(linear, wide, curve).to(x.dtype)

    return softplus


broken, fixed = _make(True), _make(False)


def reference(x, *, beta=1.0):
    _check(x, beta)
    _bounded(1e30, x)
    return F.softplus(x.double(), beta, THRESHOLD).to(x.dtype)


def example():
    return (torch.randn(6, 14),)


def prove(op):
    x = torch.tensor([-1.0, 3.0, 25.0])
    for beta in (0.1, 50.0):
        torch.testing.assert_close(op(x, beta=beta), reference(x, beta=beta))
