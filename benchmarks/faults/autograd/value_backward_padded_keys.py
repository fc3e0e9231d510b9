"""Attention whose backward recomputes P on keys zero-padded to a tile of 128. `broken` does not mask the padding, whose
P is exp(0 - lse): when all of a row's scores are very negative that overflows fp16, and inf * 0 puts NaN in dQ.
The trigger is the report's (one key, inputs scaled by 3); the mechanism is inferred."""

import torch
import torch.nn.functional as F

SOURCE = "Dao-AILab/flash-attention#334"
TILE = 128


def _make(bug):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16) and k.shape == v.shape
            assert q.dim() == 4 and (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])
            s = torch.einsum("bmhd,bnhd->bhmn", q.float(), k.float()) * q.shape[3] ** -0.5
            lse = s.logsumexp(-1, keepdim=True)
            out = torch.einsum("bhmn,bnhd->bmhd", s.softmax(-1).to(q.dtype).float(), v.float()).to(q.dtype)
            ctx.save_for_backward(q, k, v, out, lse)
            return out

        @staticmethod
        def backward(ctx, do):
            q, k, v, out, lse = ctx.saved_tensors
            n, dtype, scale = k.shape[1], q.dtype, q.shape[3] ** -0.5
            k, v = (F.pad(t.float(), (0, 0, 0, 0, 0, -n % TILE)) for t in (k, v))
            q, do = q.float(), do.float()
            s = torch.einsum("bmhd,bnhd->bhmn", q, k) * scale
            if not bug:
                s[..., n:] = -torch.inf
            p = (s - lse).exp()
            delta = (do * out.float()).sum(-1).transpose(1, 2)[..., None]
            ds = (p * (torch.einsum("bmhd,bnhd->bhmn", do, v) - delta)).to(dtype).float()
            dq = torch.einsum("bhmn,bnhd->bmhd", ds, k) * scale
            dk = torch.einsum("bhmn,bmhd->bnhd", ds, q)[:, :n] * scale
            dv = torch.einsum("bhmn,bmhd->bnhd", p.to(dtype).float(), do)[:, :n]
            return dq.to(dtype), dk.to(dtype), dv.to(dtype)

    def flash_attn_func(q, k, v):
        return Attention.apply(q, k, v)

    return flash_attn_func


broken, fixed = _make(True), _make(False)


def reference(q, k, v):
    s = torch.einsum("bmhd,bnhd->bhmn", q.float(), k.float()) * q.shape[-1] ** -0.5
    return torch.einsum("bhmn,bnhd->bmhd", s.softmax(-1), v.float()).to(q.dtype)


def example():
    return tuple(torch.randn(2, 128, 4, 64).half().requires_grad_() for _ in range(3))


def prove(op):
    args = [(torch.randn(32, 1, 4, 16) * 3).half().requires_grad_() for _ in range(3)]
    got, want = (torch.autograd.grad(f(*args).sum(), args) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=5e-2, rtol=2e-2)
