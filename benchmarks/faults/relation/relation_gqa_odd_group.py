"""GQA decode attention, one program for up to 4 query heads that share a KV head. `broken` assumes that no tile of
heads straddles two groups. Trigger: at least 2 KV heads and a group above 4 that is no multiple of 4 (28 / 4 heads as
in Qwen2, or 12 / 2)."""

import torch
from torch import Tensor

BLOCK_H, BLOCK_N = 4, 64


def _kernel(q, k, v, bug):
    assert (
        q.dim() == 3 and k.dim() == 4 and k.shape == v.shape and q.dtype == k.dtype == v.dtype and q.is_floating_point()
    )
    (B, H, D), (_, HK, S, _) = q.shape, k.shape
    assert len(k) == B and k.shape[3] == D and D in (64, 128) and S > 0 and H >= HK > 0 and H % HK == 0
    group, out = H // HK, q.new_empty(q.shape)
    step = min(BLOCK_H, group)
    if bug:
        tiles = [(h, min(h + step, H)) for h in range(0, H, step)]
    else:
        tiles = [(g + h, g + min(h + step, group)) for g in range(0, H, group) for h in range(0, group, step)]
    for lo, hi in tiles:
        top, total, acc = torch.full((B, hi - lo, 1), -torch.inf), 0, 0
        for n in range(0, S, BLOCK_N):
            s = q[:, lo:hi].float() @ k[:, lo // group, n : n + BLOCK_N].float().mT * D**-0.5
            new = torch.maximum(top, s.amax(2, keepdim=True))
            safe = new.masked_fill(new == -torch.inf, 0)
            p, alpha, top = (s - safe).exp(), (top - safe).exp(), new
            total, acc = (
                total * alpha + p.sum(2, keepdim=True),
                acc * alpha + p @ v[:, lo // group, n : n + BLOCK_N].float(),
            )
        out[:, lo:hi] = acc / total
    return out


@torch.library.custom_op("b_relation_gqa_odd_group::broken", mutates_args=())
def broken(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _kernel(q, k, v, bug=True)


@torch.library.custom_op("b_relation_gqa_odd_group::fixed", mutates_args=())
def fixed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _kernel(q, k, v, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, k, v):
    return q.new_empty(q.shape)


def reference(q, k, v):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    p = (torch.einsum("bhd,bhsd->bhs", q.float(), k) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("bhs,bhsd->bhd", p, v).to(q.dtype)


def example(heads=16, kv_heads=4):
    return torch.randn(3, heads, 64).bfloat16(), *(torch.randn(3, kv_heads, 100, 64).bfloat16() for _ in range(2))


def prove(op):
    args = example(28, 4)
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-2, rtol=2e-2)
