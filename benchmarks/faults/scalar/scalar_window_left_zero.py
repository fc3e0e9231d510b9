"""Causal attention with a left window, where -1 means unlimited. `broken` switches the window on with `> 0` and not
`>= 0`. Trigger: window_left = 0, where each token sees only itself and `broken` attends to the whole prefix."""

import torch
from torch import Tensor

BM = 32


def _kernel(q, k, v, sm_scale, window_left, bug):
    assert q.dim() == 3 and q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype and q.is_floating_point()
    assert q.shape[2] in (32, 64, 128) and window_left >= -1
    local, T, out = window_left > 0 if bug else window_left >= 0, q.shape[1], q.new_empty(q.shape)
    for m in range(0, T, BM):
        lo, hi = max(0, m - window_left) // BM * BM if local else 0, min(m + BM, T)
        gap = torch.arange(m, hi)[:, None] - torch.arange(lo, hi)
        live = (gap >= 0) & (gap <= window_left) if local else gap >= 0
        s = q[:, m:hi].float() @ k[:, lo:hi].float().mT * sm_scale
        out[:, m:hi] = s.masked_fill(~live, -torch.inf).softmax(2) @ v[:, lo:hi].float()
    return out


@torch.library.custom_op("b_scalar_window_left_zero::broken", mutates_args=())
def broken(q: Tensor, k: Tensor, v: Tensor, sm_scale: float, window_left: int = -1) -> Tensor:
    return _kernel(q, k, v, sm_scale, window_left, bug=True)


@torch.library.custom_op("b_scalar_window_left_zero::fixed", mutates_args=())
def fixed(q: Tensor, k: Tensor, v: Tensor, sm_scale: float, window_left: int = -1) -> Tensor:
    return _kernel(q, k, v, sm_scale, window_left, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, k, v, sm_scale, window_left=-1):
    return q.new_empty(q.shape)


def reference(q, k, v, sm_scale, window_left=-1):
    mask = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
    if window_left >= 0:
        mask = mask.triu(-window_left)
    s = q.float() @ k.float().mT * sm_scale
    return (s.masked_fill(~mask, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def example():
    return *(torch.randn(4, 128, 64).half() for _ in range(3)), 0.125, 48


def prove(op):
    args = *example()[:4], 0
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-2, rtol=1e-2)
