"""Fused residual add and RMSNorm, returning (normed, sum). The backward shares the rows among at most 32 programs,
each with a partial weight gradient. `broken` rounds the rows per program down, so with more than 32 rows, and no
multiple of 32, the last rows are missing from the weight's gradient."""

import torch
import torch.nn.functional as F

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _normalise(h, eps):
    unit = h.abs().amax(1, keepdim=True).clamp(min=1).reciprocal()  # scaled, so that the squares cannot overflow
    r = ((h * unit).square().mean(1, keepdim=True) + eps * unit * unit).rsqrt()
    return h * unit * r, unit * r


def _build(bug):
    class AddNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, residual, weight, eps):
            assert x.dtype in FLOATS and x.dtype == residual.dtype == weight.dtype, "unsupported dtype"
            assert x.dim() == 2 and x.shape == residual.shape and weight.shape == x.shape[1:] and len(weight), (
                "bad shapes"
            )
            assert 1e-20 <= eps <= 1, "eps must be in [1e-20, 1]"
            ctx.save_for_backward(x, residual, weight)
            ctx.eps, h = eps, x.float() + residual.float()
            assert h.isfinite().all(), "the sum must be finite"
            return (_normalise(h, eps)[0] * weight.float()).to(x.dtype), h.to(x.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, dy, dsum):
            x, residual, weight = ctx.saved_tensors
            unit, rstd = _normalise(x.float() + residual.float(), ctx.eps)
            g, (M, N) = dy.float() * weight.float(), x.shape
            dh = ((g - unit * (g * unit).mean(1, keepdim=True)) * rstd + dsum.float()).to(x.dtype)
            programs = max(1, min(32, M))
            each = M // programs if bug else -(-M // programs)
            terms = F.pad(dy.float() * unit, (0, 0, 0, programs))[: programs * each]
            return dh, dh.clone(), terms.reshape(programs, each, N).sum(1).sum(0).to(weight.dtype), None

    def fused_add_rms_norm(x, residual, weight, eps):
        return AddNorm.apply(x, residual, weight, eps)

    return fused_add_rms_norm


broken, fixed = _build(True), _build(False)


def reference(x, residual, weight, eps):
    h = x.double() + residual.double()
    return (h / (h.square().mean(1, keepdim=True) + eps).sqrt() * weight.double()).to(x.dtype), h.to(x.dtype)


def example(rows=64):
    return (
        torch.randn(rows, 128).bfloat16().requires_grad_(),
        torch.randn(rows, 128).bfloat16().requires_grad_(),
        (1 + 0.1 * torch.randn(128)).bfloat16().requires_grad_(),
        1e-6,
    )


def prove(op):
    args, up = example(45), list(torch.randn(2, 45, 128).bfloat16())
    torch.testing.assert_close(
        torch.autograd.grad(op(*args), args[:3], up),
        torch.autograd.grad(reference(*args), args[:3], up),
        atol=2e-2,
        rtol=2e-2,
    )
