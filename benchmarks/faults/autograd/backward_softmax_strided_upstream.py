"""Megatron-style scaled causal softmax. The backward of `broken` reads the upstream gradient as if it were
contiguous. Trigger: a permuted or sliced upstream gradient, as when the output is transposed or concatenated before
its next use."""

import torch


def _make(bug):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scores, scale):
            assert (
                scores.dim() == 3
                and scores.shape[1] == scores.shape[2]
                and scores.dtype in (torch.float16, torch.bfloat16)
            )
            future = torch.arange(scores.shape[1])[:, None] < torch.arange(scores.shape[1])
            p = (scores.contiguous().float() * scale).masked_fill(future, -torch.inf).softmax(2)
            ctx.scale = scale
            ctx.save_for_backward(p)
            return p.to(scores.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, up):
            (p,) = ctx.saved_tensors
            if bug and 0 not in up.stride():  # the launcher materialises only broadcast gradients
                up = up.as_strided(p.shape, p.stride())
            grad = torch.empty(p.shape, dtype=up.dtype)
            for i in range(0, p.shape[1], 32):
                y, dy = p[:, i : i + 32], up[:, i : i + 32].float()
                grad[:, i : i + 32] = ctx.scale * y * (dy - (y * dy).sum(2, keepdim=True))
            return grad, None

    def scaled_causal_softmax(scores, scale):
        return Softmax.apply(scores, scale)

    return scaled_causal_softmax


broken, fixed = _make(True), _make(False)


def reference(scores, scale):
    mask = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)
    return (scores.float() * scale).masked_fill(mask, -torch.inf).softmax(-1).to(scores.dtype)


def example():
    return (torch.randn(8, 64, 64) * 4).half().requires_grad_(), 0.25


def prove(op):
    (x, scale), up = example(), torch.randn(64, 8, 64).half()
    got, want = (torch.autograd.grad(f(x, scale).transpose(0, 1), x, up) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-2)
