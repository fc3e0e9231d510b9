"""Chunked gated linear attention, returning the output and the final state. `broken` takes a chunk's total decay from
its last lane, which a masked load has set to 0 in a partial chunk. Trigger: a length that is no multiple of 32; only
the final state is wrong."""

import torch
import torch.nn.functional as F
from torch import Tensor

BT = 32


def _kernel(q, k, v, g, bug):
    assert q.dim() == v.dim() == 4 and q.shape == k.shape and v.shape[:3] == q.shape[:3] == g.shape
    assert q.dtype == k.dtype == v.dtype and q.is_floating_point() and g.dtype == torch.float32
    assert q.shape[3] in (16, 32, 64, 128) and bool(((g <= 0) & (g > -1e4)).all()), "g is a log decay"
    B, H, T, K = q.shape
    out, S = v.new_empty(v.shape), torch.zeros(B, H, K, v.shape[3])
    for t in range(0, T, BT):
        n = min(BT, T - t)
        bq, bk, bv = (x[:, :, t : t + n].float() for x in (q, k, v))
        c = g[:, :, t : t + n].double().cumsum(-1)
        last = F.pad(c, (0, BT - n))[..., -1:] if bug else c[..., -1:]
        decay = (c[..., :, None] - c[..., None, :]).exp().tril().float()
        out[:, :, t : t + n] = ((bq * c.exp().float()[..., None]) @ S + ((bq @ bk.mT).tril() * decay) @ bv) * K**-0.5
        S = S * last.exp().float()[..., None] + (bk * (last - c).exp().float()[..., None]).mT @ bv
    return out, S


@torch.library.custom_op("b_size_gla_last_chunk_decay::broken", mutates_args=())
def broken(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(q, k, v, g, bug=True)


@torch.library.custom_op("b_size_gla_last_chunk_decay::fixed", mutates_args=())
def fixed(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(q, k, v, g, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, k, v, g):
    return v.new_empty(v.shape), g.new_empty(*q.shape[:2], q.shape[3], v.shape[3])


def reference(q, k, v, g):
    B, H, T, K = q.shape
    S, out = torch.zeros(B, H, K, v.shape[3]), torch.zeros(v.shape)
    for t in range(T):
        S = S * g[:, :, t, None, None].exp() + k[:, :, t, :, None].float() * v[:, :, t, None, :].float()
        out[:, :, t] = (q[:, :, t, :, None].float() * S).sum(2) * K**-0.5
    return out.to(v.dtype), S


def example():
    return *(torch.randn(2, 4, 96, 32).bfloat16() for _ in range(3)), F.logsigmoid(torch.randn(2, 4, 96)) / 16


def prove(op):
    args = [x[:, :, :77].contiguous() for x in example()]
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
