"""MoE permute: a stable counting sort of the routed tokens by expert, returning the rows and the experts' offsets.
`broken` keeps the sorted slot numbers in int16. Trigger: tokens * top_k > 32768 (a prefill of 5000 tokens with
top-8)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _kernel(x, topk_ids, num_experts, bug):
    assert x.dim() == topk_ids.dim() == 2 and len(x) == len(topk_ids) and topk_ids.dtype in (torch.int32, torch.int64)
    assert (
        0 < num_experts <= 1024 and topk_ids.shape[1] > 0 and bool(((topk_ids >= 0) & (topk_ids < num_experts)).all())
    )
    ids, k = topk_ids.flatten(), topk_ids.shape[1]
    order, offsets = torch.empty(len(ids), dtype=torch.int16 if bug else torch.int32), [0]
    for e in range(num_experts):
        slots = (ids == e).nonzero()[:, 0]
        order[offsets[-1] : offsets[-1] + len(slots)] = slots.to(order.dtype)
        offsets.append(offsets[-1] + len(slots))
    out = x.new_empty(len(ids), x.shape[1])
    for m in range(0, len(ids), 1024):
        out[m : m + 1024] = x[order[m : m + 1024].long() // k]
    return out, torch.tensor(offsets, dtype=torch.int32)


@torch.library.custom_op("b_large_moe_permute_int16::broken", mutates_args=())
def broken(x: Tensor, topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    return _kernel(x, topk_ids, num_experts, bug=True)


@torch.library.custom_op("b_large_moe_permute_int16::fixed", mutates_args=())
def fixed(x: Tensor, topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    return _kernel(x, topk_ids, num_experts, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, topk_ids, num_experts):
    return x.new_empty(topk_ids.numel(), x.shape[1]), x.new_empty(num_experts + 1, dtype=torch.int32)


def reference(x, topk_ids, num_experts):
    ids = topk_ids.flatten().long()
    return x[ids.argsort(stable=True) // topk_ids.shape[1]], F.pad(
        ids.bincount(minlength=num_experts).cumsum(0), (1, 0)
    ).int()


def example(tokens=128):
    return torch.randn(tokens, 128).bfloat16(), torch.randn(tokens, 32).topk(8).indices.int(), 32


def prove(op):
    args = example(5000)
    torch.testing.assert_close(op(*args), reference(*args))
