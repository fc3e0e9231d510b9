"""Causal attention against a paged cache. With several queries `broken` takes a prefill path that aligns the causal
mask to the first key, so it is right for decode and for a fresh prompt, and wrong when the queries extend a cached
prefix. The trigger is the report's; the mechanism is inferred. The example is a fresh prompt."""

import torch
from torch import Tensor

SOURCE = "sgl-project/sgl-kernel-xpu#196"


def _kernel(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, bug):
    assert q.dtype == k_cache.dtype == v_cache.dtype and k_cache.shape == v_cache.shape
    assert len(cu_seqlens_q) == len(cache_seqlens) + 1 == len(page_table) + 1 and q.shape[1] % k_cache.shape[2] == 0
    out, page, group = q.new_zeros(q.shape), k_cache.shape[1], q.shape[1] // k_cache.shape[2]
    for b, n in enumerate(cache_seqlens.tolist()):
        rows = slice(int(cu_seqlens_q[b]), int(cu_seqlens_q[b + 1]))
        m, pos = len(q[rows]), torch.arange(n)
        if m == 0 or n == 0:
            continue
        k, v = (
            t[page_table[b, pos // page].long(), pos % page].float().repeat_interleave(group, 1)
            for t in (k_cache, v_cache)
        )
        s = torch.einsum("mhd,nhd->hmn", q[rows].float(), k) * softmax_scale
        s.masked_fill_(pos > torch.arange(m)[:, None] + (0 if bug and m > 1 else n - m), -torch.inf)
        p = (s - s.amax(-1, keepdim=True)).exp()
        out[rows] = (p.to(q.dtype).float() @ v.transpose(0, 1) / p.sum(-1, keepdim=True)).transpose(0, 1)
    return out


@torch.library.custom_op("r_relation_extend_with_prefix::broken", mutates_args=())
def broken(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    softmax_scale: float,
) -> Tensor:
    return _kernel(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, bug=True)


@torch.library.custom_op("r_relation_extend_with_prefix::fixed", mutates_args=())
def fixed(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    softmax_scale: float,
) -> Tensor:
    return _kernel(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale):
    return q.new_empty(q.shape)


def reference(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale):
    outs, group = [], q.shape[1] // k_cache.shape[2]
    for b, n in enumerate(cache_seqlens.tolist()):
        qb = q[cu_seqlens_q[b] : cu_seqlens_q[b + 1]].float()
        k, v = (
            t[page_table[b].long()].flatten(0, 1)[:n].float().repeat_interleave(group, 1) for t in (k_cache, v_cache)
        )
        s = torch.einsum("mhd,nhd->hmn", qb, k) * softmax_scale
        s = s.masked_fill(~torch.ones(len(qb), n, dtype=torch.bool).tril(n - len(qb)), -torch.inf)
        outs.append(torch.einsum("hmn,nhd->mhd", s.softmax(-1), v))
    return torch.cat(outs).to(q.dtype)


def example():
    return (
        torch.randn(104, 8, 64).bfloat16(),
        torch.randn(8, 16, 2, 64).bfloat16(),
        torch.randn(8, 16, 2, 64).bfloat16(),
        torch.randperm(8).int().view(2, 4),
        torch.tensor([64, 40]).int(),
        torch.tensor([0, 64, 104]).int(),
        0.125,
    )


def prove(op):
    q, k, v, table, _, _, scale = example()
    args = q[:6], k, v, table, torch.tensor([7, 3]).int(), torch.tensor([0, 3, 6]).int(), scale
    torch.testing.assert_close(op(*args), reference(*args), atol=2e-2, rtol=2e-2)
