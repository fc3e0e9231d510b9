"""RMSNorm whose backward adds the weight gradient row by row. `broken` keeps that sum in the weight's dtype and not
in float32. Trigger: bf16 and many rows; dw is about 1.5% off on the example and several percent off at 4096 rows."""

import torch


def _make(bug):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps):
            assert x.dim() == 2 and weight.shape == x.shape[1:] and x.dtype == weight.dtype and eps > 0
            assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
            rstd = (x.float().square().mean(1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(x, weight, rstd)
            return (x.float() * rstd * weight.float()).to(x.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, up):
            x, weight, rstd = ctx.saved_tensors
            hat, m = x.float() * rstd, up.float() * weight.float()
            dw = torch.zeros(weight.shape, dtype=weight.dtype if bug else torch.float32)
            for row in up.float() * hat:
                dw += row
            return (rstd * (m - hat * (m * hat).mean(1, keepdim=True))).to(x.dtype), dw.to(weight.dtype), None

    def rms_norm(x, weight, eps=1e-6):
        return Norm.apply(x, weight, eps)

    return rms_norm


broken, fixed = _make(True), _make(False)


def reference(x, weight, eps=1e-6):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def example(rows=80):
    return (
        torch.randn(rows, 256).bfloat16().requires_grad_(),
        (1 + 0.1 * torch.randn(256)).bfloat16().requires_grad_(),
        1e-6,
    )


def prove(op):
    args, up = example(4096), torch.randn(4096, 256).bfloat16()
    got, want = (torch.autograd.grad(f(*args), args[:2], up) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)
