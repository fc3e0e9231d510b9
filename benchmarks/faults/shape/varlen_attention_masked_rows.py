"""Causal varlen attention, aligned bottom right, returning (out, lse). A row that sees no key gives out 0 and lse
-inf. `broken` masks with a finite number and only skips sequences without keys, so with more queries than keys the
first rows average V."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTS = (torch.int32, torch.int64)
INF = float("inf")
LOG2E = 1.4426950408889634
LN2 = 0.6931471805599453


def _kernel(q, k, v, cu_q, cu_k, scale, bug):
    assert q.dtype in FLOATS and q.dtype == k.dtype == v.dtype, "unsupported dtype"
    assert q.dim() == k.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] > 0, "bad shapes"
    (T, H, D), HK = q.shape, k.shape[1]
    assert H > 0 and HK > 0 and H % HK == 0, "query heads must be a multiple of KV heads"
    assert cu_q.dtype in INTS and cu_k.dtype in INTS and cu_q.dim() == 1 and cu_q.shape == cu_k.shape, "bad cu_seqlens"
    for cu, n in ((cu_q, T), (cu_k, len(k))):
        assert len(cu) and cu[0] == 0 and cu[-1] == n and (cu[1:] >= cu[:-1]).all(), (
            "cu_seqlens must rise from 0 to the total"
        )
    assert all(t.isfinite().all() for t in (q, k, v)), "q, k and v must be finite"
    top = [float(t.abs().max()) if t.numel() else 0.0 for t in (q, k, v)]
    assert max(top[0] * top[1] * D, 1) * max(abs(scale), 1) < 1e37 and top[2] * len(k) < 1e37, "would overflow float32"
    cq, ck = cu_q.tolist(), cu_k.tolist()
    out, lse = q.new_zeros(q.shape), q.new_full((H, T), -INF, dtype=torch.float32)
    for a, b, c, d in zip(cq, cq[1:], ck, ck[1:]):
        if a == b or c == d:
            continue
        qs = q[a:b].float().transpose(0, 1)
        ks, vs = (t[c:d].float().repeat_interleave(H // HK, 1).transpose(0, 1) for t in (k, v))
        m, den, acc = qs.new_full((H, b - a), -INF), qs.new_zeros(H, b - a), qs.new_zeros(H, b - a, D)
        last = torch.arange(b - a)[:, None] + (d - c) - (b - a)
        for j in range(0, d - c, 64):
            s = qs @ ks[:, j : j + 64].mT * scale
            s = s.masked_fill(j + torch.arange(s.shape[2]) > last, -1e30 if bug else -INF)
            new = torch.maximum(m, s.amax(2))
            base = new.masked_fill(new == -INF, 0)
            p, alpha = ((s - base[..., None]) * LOG2E).exp2(), ((m - base) * LOG2E).exp2()
            m, den, acc = new, den * alpha + p.sum(2), acc * alpha[..., None] + p @ vs[:, j : j + 64]
        out[a:b] = (acc * den.clamp(min=1).reciprocal()[..., None]).transpose(0, 1)
        lse[:, a:b] = m + den.log2() * LN2
    return out, lse


@torch.library.custom_op("b3_varlen_attention_masked_rows::broken", mutates_args=())
def broken(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return _kernel(q, k, v, cu_q, cu_k, scale, bug=True)


@torch.library.custom_op("b3_varlen_attention_masked_rows::fixed", mutates_args=())
def fixed(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return _kernel(q, k, v, cu_q, cu_k, scale, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, k, v, cu_q, cu_k, scale):
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def reference(q, k, v, cu_q, cu_k, scale):
    out, lse = q.new_zeros(q.shape), torch.zeros(q.shape[1], len(q))
    cq, ck, rep = cu_q.tolist(), cu_k.tolist(), q.shape[1] // k.shape[1]
    for _n, (a, b, c, d) in enumerate(zip(cq, cq[1:], ck, ck[1:])):
        ks, vs = k[c:d].float().repeat_interleave(rep, 1), v[c:d].float().repeat_interleave(rep, 1)
        s = torch.einsum("qhd,khd->hqk", q[a:b].float(), ks) * scale
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - ((d - c) - (b - a))
        s = s.masked_fill(ahead > 0, -INF)
        p = s.softmax(2).masked_fill(ahead > 0, 0)
        out[a:b], lse[:, a:b] = torch.einsum("hqk,khd->qhd", p, vs), s.logsumexp(2)
    return out, lse


def example(len_q=(16, 4, 28), len_k=(48, 0, 80)):
    cu_q, cu_k = (torch.tensor([0, *n]).cumsum(0).int() for n in (len_q, len_k))
    q, k, v = (
        torch.randn(sum(len_q), 4, 32).half(),
        torch.randn(sum(len_k), 2, 32).half(),
        torch.randn(sum(len_k), 2, 32).half(),
    )
    return q, k, v, cu_q, cu_k, 32**-0.5


def prove(op):
    args = example((16, 12, 28), (48, 5, 80))
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-2, rtol=1e-2)
