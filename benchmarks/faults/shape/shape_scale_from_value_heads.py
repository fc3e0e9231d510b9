"""Multi-head attention over packed heads, by online softmax. `broken` takes the softmax scale from the head size of
the values, which is right only while the values are as wide as the queries."""

import math

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, head_size):
    @torch.library.custom_op(f"shape_scale_from_value_heads::{name}", mutates_args=())
    def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        out, acc = q.new_empty(len(q), v.shape[1]), torch.promote_types(q.dtype, torch.float32)
        q, k, v = (t.to(acc).unflatten(1, (heads, -1)).transpose(0, 1) for t in (q, k, v))
        peak, mass, total = q.new_full((heads, q.shape[1], 1), -torch.inf), 0.0, 0.0
        for keys, values in zip(k.split(32, 1), v.split(32, 1)):
            score = q @ keys.mT * (math.log2(math.e) / head_size(q, v) ** 0.5)
            top = torch.maximum(peak, score.amax(-1, keepdim=True))
            fade, weight = (peak - top).exp2(), (score - top).exp2()
            peak, mass, total = top, mass * fade + weight.sum(-1, keepdim=True), total * fade + weight @ values
        return out.copy_((total / mass).transpose(0, 1).flatten(1))

    attend.register_fake(lambda q, k, v, heads: q.new_empty(q.shape[0], v.shape[1]))
    return attend


broken = _make("broken", lambda q, v: v.shape[-1])
fixed = _make("fixed", lambda q, v: q.shape[-1])


def reference(q, k, v, heads):
    if not q.dim() == k.dim() == v.dim() == 2 or q.shape[1] != k.shape[1] or len(k) != len(v) or 0 in k.shape + v.shape:
        raise ValueError("expected q (m, heads * d), k (n, heads * d) and v (n, heads * e)")
    if heads < 1 or q.shape[1] % heads or v.shape[1] % heads:
        raise ValueError("the head count must divide both widths")
    if not q.is_floating_point() or not all(t.dtype == q.dtype and (t.abs() <= 30).all() for t in (q, k, v)):
        raise ValueError("expected one float dtype and magnitudes of at most 30")
    queries, keys, values = (t.double().unflatten(1, (heads, -1)) for t in (q, k, v))
    weight = (torch.einsum("mhd,nhd->hmn", queries, keys) / keys.shape[2] ** 0.5).softmax(-1)
    return torch.einsum("hmn,nhe->mhe", weight, values).flatten(1).to(q.dtype)


def example():
    return torch.randn(10, 24), torch.randn(10, 24), torch.randn(10, 24), 3


def prove(op):
    args = torch.ones(1, 2), torch.tensor([[1.0, 2.0], [0.0, 0.0]]), torch.arange(16.0).view(2, 8), 2
    torch.testing.assert_close(op(*args), reference(*args))
