"""LoRA linear layer, x W^T + s (x A^T) B^T, whose backward skips work that is not needed. `broken` computes the low-
rank upstream gradient only if A needs a gradient, so dx loses the adapter's path otherwise. Trigger: x requires grad
while A is frozen (LoRA-FA, or a frozen adapter)."""

import torch
import torch.nn.functional as F


def _make(bug):
    class LoRA(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, W, A, B, s):
            assert x.dim() == W.dim() == A.dim() == B.dim() == 2 and x.dtype == W.dtype == A.dtype == B.dtype
            assert x.shape[1] == W.shape[1] == A.shape[1] and B.shape == (len(W), len(A))
            assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
            ctx.s = s
            ctx.save_for_backward(x, W, A, B)
            return (x.float() @ W.float().T + s * (x.float() @ A.float().T @ B.float().T)).to(x.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, up):
            (x, W, A, B), dy = (t.float() for t in ctx.saved_tensors), up.float()
            need_x, need_W, need_A, need_B, _ = ctx.needs_input_grad
            dh = ctx.s * dy @ B if need_A or (need_x and not bug) else None
            dx = dy @ W if need_x else None
            if need_x and dh is not None:
                dx += dh @ A
            grads = (
                dx,
                dy.T @ x if need_W else None,
                dh.T @ x if need_A else None,
                ctx.s * dy.T @ (x @ A.T) if need_B else None,
            )
            return *(None if g is None else g.to(up.dtype) for g in grads), None

    def lora_linear(x, W, A, B, s):
        return LoRA.apply(x, W, A, B, s)

    return lora_linear


broken, fixed = _make(True), _make(False)


def reference(x, W, A, B, s):
    h = x.float()
    return (F.linear(h, W.float()) + s * F.linear(F.linear(h, A.float()), B.float())).to(x.dtype)


def example():
    W, A, B = ((torch.randn(shape) * 0.06).bfloat16() for shape in ((192, 256), (16, 256), (192, 16)))
    return torch.randn(48, 256).bfloat16().requires_grad_(), W, A.requires_grad_(), B.requires_grad_(), 2.0


def prove(op):
    (x, W, A, B, s), up = example(), torch.randn(48, 192).bfloat16()
    got, want = (torch.autograd.grad(f(x, W, A.detach(), B, s), (x, B), up) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)
