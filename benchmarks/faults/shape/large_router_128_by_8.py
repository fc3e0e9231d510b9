"""MoE router: experts are chosen by softmax plus a bias and weighted by the softmax alone. The path of `broken`
that is specialised for 128 experts and top 8 returns the biased scores as weights."""

import torch
from torch import Tensor

SOURCE = "MetaX-MACA/vLLM-metax#284"


def _kernel(topk_weights, topk_ids, gating_output, bias, bug):
    (T, E), k = gating_output.shape, topk_ids.shape[1]
    assert topk_weights.shape == topk_ids.shape == (T, k) and bias.shape == (E,) and k <= E
    x = gating_output.float()
    e = (x - x.amax(1, keepdim=True)).exp()
    p = e * e.sum(1, keepdim=True).reciprocal()
    left = p + bias
    source = left.clone() if bug and (E, k) == (128, 8) else p
    ids = left.sort(dim=1, descending=True, stable=True).indices[:, :k]
    topk_ids.copy_(ids), topk_weights.copy_(source.gather(1, ids))


@torch.library.custom_op("r_large_router_128_by_8::broken", mutates_args=("topk_weights", "topk_ids"))
def broken(topk_weights: Tensor, topk_ids: Tensor, gating_output: Tensor, bias: Tensor) -> None:
    return _kernel(topk_weights, topk_ids, gating_output, bias, bug=True)


@torch.library.custom_op("r_large_router_128_by_8::fixed", mutates_args=("topk_weights", "topk_ids"))
def fixed(topk_weights: Tensor, topk_ids: Tensor, gating_output: Tensor, bias: Tensor) -> None:
    return _kernel(topk_weights, topk_ids, gating_output, bias, bug=False)


def reference(topk_weights, topk_ids, gating_output, bias):
    p = gating_output.float().softmax(-1)
    ids = (p + bias).topk(topk_ids.shape[1]).indices
    topk_ids.copy_(ids), topk_weights.copy_(p.gather(1, ids))


def example(E=64, k=4):
    return (
        torch.empty(16, k),
        torch.empty(16, k, dtype=torch.int32),
        torch.randn(16, E).bfloat16(),
        torch.randn(E) * 0.1,
    )


def prove(op):
    w, ids, gating, bias = example(128, 8)
    want = torch.empty_like(w)
    op(w, ids, gating, bias), reference(want, torch.empty_like(ids), gating, bias)
    torch.testing.assert_close(w, want)
