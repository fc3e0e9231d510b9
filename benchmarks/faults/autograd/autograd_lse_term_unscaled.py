"""Attention with an online softmax that also returns each row's log-sum-exp. The backward of `broken` leaves the
softmax scale out of the term that comes from the second output, so it is right only at scale 1."""

import torch
from torch import Tensor

SOURCE = None
TILE = 16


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


@torch.library.custom_op("exotic_autograd_lse_term_unscaled::forward", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    peak = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    total, acc = torch.zeros_like(peak), peak.new_zeros(q.shape)
    for keys, values in zip(k.double().split(TILE, 1), v.double().split(TILE, 1)):
        scores = q.double() @ keys.mT * scale
        new_peak = torch.maximum(peak, scores.amax(-1))
        p, shrink = (scores - new_peak[..., None]).exp(), (peak - new_peak).exp()
        total, acc, peak = total * shrink + p.sum(-1), acc * shrink[..., None] + p @ values, new_peak
    return (acc / total[..., None]).to(q.dtype).contiguous(), (peak + total.log()).to(q.dtype).contiguous()


_forward.register_fake(lambda q, k, v, scale: (q.new_empty(q.shape), q.new_empty(q.shape[:2])))


def _check(q, k, v, dropout_p):
    _floats(q, k, v)
    _require(q.dim() == k.dim() == 3 and k.shape == v.shape and k.shape[1] > 0, "expected (heads, length, width)")
    _require(q.shape[0] == k.shape[0] and q.shape[2] == k.shape[2], "heads and width must agree")
    _require(dropout_p == 0, "dropout is not supported")


def _make(faulty):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, scale):
            ctx.save_for_backward(q, k, v)
            ctx.scale = scale
            return _forward(q, k, v, scale)

        @staticmethod
        def backward(ctx, d_out, d_lse):
            q, k, v = (t.double() for t in ctx.saved_tensors)
            p = (q @ k.mT * ctx.scale).softmax(-1)
            dp = d_out.double() @ v.mT
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * ctx.scale
            ds = ds + p * d_lse.double()[..., None] * (1.0 if faulty else ctx.scale)
            dtype = d_out.dtype
            return (ds @ k).to(dtype), (ds.mT @ q).to(dtype), (p.mT @ d_out.double()).to(dtype), None

    def attention(q, k, v, dropout_p=0.0, scale=1.0):
        _check(q, k, v, dropout_p)
        return Attention.apply(q, k, v, scale)

    return attention


broken, fixed = _make(True), _make(False)


def reference(q, k, v, dropout_p=0.0, scale=1.0):
    _check(q, k, v, dropout_p)
    _bounded(100, q, k, v, torch.tensor(scale))
    scores = q.double() @ k.double().mT * scale
    return (scores.softmax(-1) @ v.double()).to(q.dtype), scores.logsumexp(-1).to(q.dtype)


def example():
    return torch.randn(2, 6, 8), torch.randn(2, 20, 8), torch.randn(2, 20, 8), 0.0, 1.0


def _gradients(fn, *args):
    args = [a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    outs = fn(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    seeds = [torch.arange(out.numel()).cos().view(out.shape).to(out.dtype) for out in outs]
    return torch.autograd.grad(outs, [a for a in args if getattr(a, "requires_grad", False)], seeds)


def prove(op):
    args = *example()[:4], 0.25
    torch.testing.assert_close(_gradients(op, *args), _gradients(reference, *args))
