"""One LAMB step in place, with float32 moments. The trust ratio |p| / |update| is 1 if either norm is 0. `broken`
guards only the update's norm, so a parameter that starts at zero (a bias, LoRA's B) never moves."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INF = float("inf")


def _norm(t):
    top = t.abs().max().clamp(min=2.0**-126)
    return float(top) * float((t / top).square().sum().sqrt())


def _kernel(p, grad, m, v, step, lr, beta1, beta2, eps, weight_decay, bug):
    assert p.dtype in FLOATS and grad.dtype == p.dtype and m.dtype == v.dtype == torch.float32, "unsupported dtype"
    assert p.shape == grad.shape == m.shape == v.shape, "shapes differ"
    assert step >= 1 and 0 <= beta1 < 1 and 0 <= beta2 < 1 and 1e-15 <= eps < INF, "bad step, betas or eps"
    assert 0 <= lr < INF and 0 <= weight_decay < INF, "bad lr or weight decay"
    if p.numel() == 0:
        return
    assert all(s or n < 2 for t in (p, m, v) for s, n in zip(t.stride(), t.shape)), "a mutated tensor overlaps itself"
    assert len({t.data_ptr() for t in (p, grad, m, v)}) == 4, "tensors must be distinct"
    assert (v >= 0).all() and all(t.isfinite().all() for t in (p, grad, m, v)), "want finite values and v >= 0"
    w, g = p.float(), grad.float()
    m1, v1 = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    update = (
        m1 * (v1.sqrt() * (1 - beta2**step) ** -0.5 + eps).reciprocal() * (1 / (1 - beta1**step)) + weight_decay * w
    )
    assert v1.isfinite().all() and update.isfinite().all(), "the step overflows float32"
    wn, un = _norm(w), _norm(update)
    ratio = wn / un if un > 0 and (bug or wn > 0) else 1.0
    p.copy_(w - lr * ratio * update.double())
    m.copy_(m1)
    v.copy_(v1)


@torch.library.custom_op("b3_lamb_step_trust_ratio::broken", mutates_args=("p", "m", "v"))
def broken(
    p: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    return _kernel(p, grad, m, v, step, lr, beta1, beta2, eps, weight_decay, bug=True)


@torch.library.custom_op("b3_lamb_step_trust_ratio::fixed", mutates_args=("p", "m", "v"))
def fixed(
    p: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    return _kernel(p, grad, m, v, step, lr, beta1, beta2, eps, weight_decay, bug=False)


@broken.register_fake
@fixed.register_fake
def _(p, grad, m, v, step, lr, beta1, beta2, eps, weight_decay):
    return None


def reference(p, grad, m, v, step, lr, beta1, beta2, eps, weight_decay):
    w, g = p.double(), grad.double()
    m1, v1 = beta1 * m.double() + (1 - beta1) * g, beta2 * v.double() + (1 - beta2) * g**2
    update = m1 / (1 - beta1**step) / ((v1 / (1 - beta2**step)).sqrt() + eps) + weight_decay * w
    wn, un = w.norm(), update.norm()
    p.copy_(w - lr * (wn / un if wn > 0 and un > 0 else 1.0) * update)
    m.copy_(m1)
    v.copy_(v1)


def example():
    return (
        torch.randn(48, 64).half(),
        (torch.randn(48, 64) * 0.1).half(),
        torch.randn(48, 64) * 0.05,
        torch.rand(48, 64) * 0.01,
        10,
        0.02,
        0.9,
        0.999,
        1e-6,
        0.01,
    )


def prove(op):
    args = example()
    args[0].zero_()
    want = [a.clone() if isinstance(a, Tensor) else a for a in args]
    torch.testing.assert_close((op(*args), list(args)), (reference(*want), want), atol=1e-4, rtol=2e-3)
