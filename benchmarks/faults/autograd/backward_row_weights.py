"""Fused linear layer and per-token cross entropy, in chunks. The backward of `broken` scales every row by the first
element of the upstream gradient, which is right for sum() or mean() and wrong for a weighted loss."""

import torch
import torch.nn.functional as F

SOURCE = "linkedin/Liger-Kernel#968"
CHUNK = 32


def _make(bug):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, target):
            assert x.dim() == 2 and target.shape == x.shape[:1] and x.dtype == weight.dtype
            ctx.save_for_backward(x, weight, target)
            loss = torch.zeros(len(x))
            for i in range(0, len(x), CHUNK):
                z, t = (x[i : i + CHUNK].float() @ weight.float().T).to(x.dtype).float(), target[i : i + CHUNK]
                z = z - z.amax(1, keepdim=True)
                picked = z.gather(1, t.masked_fill(t == -100, 0)[:, None])[:, 0]
                loss[i : i + CHUNK] = torch.where(t == -100, 0, z.exp().sum(1).log() - picked)
            return loss

        @staticmethod
        def backward(ctx, up):
            x, weight, target = ctx.saved_tensors
            up = up[:1].expand(len(up)) if bug else up
            dx, dw = torch.zeros_like(x), torch.zeros(weight.shape)
            for i in range(0, len(x), CHUNK):
                rows, t = x[i : i + CHUNK].float(), target[i : i + CHUNK]
                dz = (rows @ weight.float().T).to(x.dtype).float().softmax(1)
                dz[torch.arange(len(t)), t.clamp(min=0)] -= 1
                dz = torch.where(t[:, None] == -100, 0, dz * up[i : i + CHUNK, None]).to(x.dtype).float()
                dx[i : i + CHUNK] = dz @ weight.float()
                dw += dz.T @ rows
            return dx, dw.to(weight.dtype), None

    def fused_linear_cross_entropy(x, weight, target):
        return Loss.apply(x, weight, target)

    return fused_linear_cross_entropy


broken, fixed = _make(True), _make(False)


def reference(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target, reduction="none")


def example():
    return (
        torch.randn(64, 128).bfloat16().requires_grad_(),
        (torch.randn(512, 128) * 0.05).bfloat16().requires_grad_(),
        torch.randint(512, (64,)),
    )


def prove(op):
    args, up = example(), (torch.arange(64) % 2).float()
    got, want = (torch.autograd.grad(f(*args), args[:2], up) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)
