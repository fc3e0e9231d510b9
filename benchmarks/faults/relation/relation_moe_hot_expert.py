"""Dropless MoE projection: tokens are bucketed by expert, multiplied, and combined with their routing weights.
`broken` launches tiles for twice the mean load of an expert and skips the rest. Trigger: skewed top-k ids, where one
expert gets more than twice the mean load (rounded up to 16)."""

import torch
from torch import Tensor

BM = 16


def _kernel(x, w, topk_ids, topk_weights, bug):
    assert (
        x.dim() == 2
        and w.dim() == 3
        and w.shape[2] == x.shape[1]
        and x.dtype == w.dtype
        and x.is_floating_point()
        and len(w)
    )
    assert (
        topk_ids.dim() == 2
        and topk_ids.shape == topk_weights.shape
        and len(topk_ids) == len(x)
        and topk_ids.shape[1] > 0
    )
    assert topk_ids.dtype in (torch.int32, torch.int64) and bool(((topk_ids >= 0) & (topk_ids < len(w))).all())
    ids, gates, k = topk_ids.flatten(), topk_weights.flatten().float(), topk_ids.shape[1]
    max_m = -(-2 * len(ids) // len(w)) if bug else len(ids)
    acc = torch.zeros(len(x), w.shape[1])
    for e in range(len(w)):
        slots = (ids == e).nonzero()[:, 0]
        for m in range(0, min(max_m, len(slots)), BM):
            s = slots[m : m + BM]
            acc.index_add_(0, s // k, x[s // k].float() @ w[e].float().T * gates[s, None])
    return acc.to(x.dtype)


@torch.library.custom_op("b_relation_moe_hot_expert::broken", mutates_args=())
def broken(x: Tensor, w: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    return _kernel(x, w, topk_ids, topk_weights, bug=True)


@torch.library.custom_op("b_relation_moe_hot_expert::fixed", mutates_args=())
def fixed(x: Tensor, w: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    return _kernel(x, w, topk_ids, topk_weights, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, w, topk_ids, topk_weights):
    return x.new_empty(x.shape[0], w.shape[1])


def reference(x, w, topk_ids, topk_weights):
    every = torch.einsum("tk,enk->ten", x.float(), w.float())
    return (every[torch.arange(len(x))[:, None], topk_ids.long()] * topk_weights.float()[..., None]).sum(1).to(x.dtype)


def example():
    weights, ids = torch.randn(96, 8).softmax(1).topk(2)
    return torch.randn(96, 128).bfloat16(), (torch.randn(8, 64, 128) * 0.1).bfloat16(), ids.int(), weights


def prove(op):
    x, w, _, weights = example()
    ids = (torch.randn(96, 8) + 3 * (torch.arange(8) == 5)).topk(2).indices.int()
    torch.testing.assert_close(op(x, w, ids, weights), reference(x, w, ids, weights), atol=2e-2, rtol=2e-2)
