"""Causal attention with dropout whose backward regenerates the mask from a seed. In `broken` the forward computes the
random counter from the key count after causal clipping and the backward from the full count, so past 64 tokens the
two passes drop different entries."""

import torch
import torch.nn.functional as F

KIND = "random"
SOURCE = "facebookresearch/xformers#755"
COMPILE = False
BLOCK = 64


def _uniform(seed, counter):
    """Counter-based generator, standing in for Philox."""
    h = counter
    for key in (seed & 0xFFFFFFFF, seed >> 32, 0x9E3779B9):
        h = (h ^ key) & 0xFFFFFFFF
        h = ((h ^ (h >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        h = ((h ^ (h >> 15)) * 0x2C1B3C6D) & 0xFFFFFFFF
    return ((h ^ (h >> 16)) >> 8).float() / 2**24


def _tile(q, k, lo, hi, p, seed, row_pitch):
    B, H, T, D = q.shape
    rows, cols = torch.arange(lo, hi)[:, None], torch.arange(hi)
    s = q[:, :, lo:hi].float() @ k[:, :, :hi].float().mT * D**-0.5
    counter = torch.arange(B * H).view(B, H, 1, 1) * T * T + rows * row_pitch + cols
    return s.masked_fill(cols > rows, -torch.inf).softmax(-1), (_uniform(seed, counter) >= p) / (1 - p)


def _make(bug):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, p):
            assert q.dim() == 4 and q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype and 0 <= p < 1
            ctx.p, ctx.seed = p, int(torch.randint(2**62, ())) if p else 0
            ctx.save_for_backward(q, k, v)
            T, out = q.shape[2], q.new_empty(q.shape)
            for lo in range(0, T, BLOCK):
                hi = min(lo + BLOCK, T)
                probs, keep = _tile(q, k, lo, hi, p, ctx.seed, hi if bug else T)
                out[:, :, lo:hi] = (probs * keep) @ v[:, :, :hi].float()
            return out

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, dout):
            q, k, v = ctx.saved_tensors
            T, D = q.shape[2:]
            dq, dk, dv = (torch.zeros(q.shape) for _ in range(3))
            for lo in range(0, T, BLOCK):
                hi = min(lo + BLOCK, T)
                probs, keep = _tile(q, k, lo, hi, ctx.p, ctx.seed, T)
                g = dout[:, :, lo:hi].float()
                dv[:, :, :hi] += (probs * keep).mT @ g
                dp = g @ v[:, :, :hi].float().mT * keep
                ds = probs * (dp - (probs * dp).sum(-1, keepdim=True)) * D**-0.5
                dq[:, :, lo:hi] = ds @ k[:, :, :hi].float()
                dk[:, :, :hi] += ds.mT @ q[:, :, lo:hi].float()
            return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None

    def causal_attention(q, k, v, dropout_p):
        return Attention.apply(q, k, v, dropout_p)

    return causal_attention


broken, fixed = _make(True), _make(False)


def reference(q, k, v, dropout_p):
    T, D = q.shape[2:]
    s = (q.float() @ k.float().mT * D**-0.5).masked_fill(torch.ones(T, T, dtype=torch.bool).triu(1), -torch.inf)
    return (F.dropout(s.softmax(-1), dropout_p) @ v.float()).to(q.dtype)


def example():
    return *(torch.randn(2, 2, 32, 32).half().requires_grad_() for _ in range(3)), 0.2


def prove(op, T=128):
    q, k, up = (torch.randn(1, 2, T, T).half() for _ in range(3))
    v = torch.eye(T).half().repeat(1, 2, 1, 1).requires_grad_()
    dropped = op(q, k, v, 0.2)  # with V = I the output is the probability matrix after dropout
    (dv,) = torch.autograd.grad(dropped, v, up)
    torch.testing.assert_close(dv.float(), dropped.float().mT @ up.float(), atol=1e-2, rtol=1e-2)
