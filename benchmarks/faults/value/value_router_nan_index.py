"""Top-k expert choice. `broken` takes the max and then looks for the lane equal to it; NaN equals nothing, so a
row holding NaN gets an expert id one past the end."""

import torch
from torch import Tensor

SOURCE = "lightseekorg/tokenspeed#605"


def _kernel(logits, k, bug):
    assert logits.dim() == 2 and 0 < k <= logits.shape[1]
    x, lane = logits.float(), torch.arange(logits.shape[1])
    free, ids, values = torch.ones(x.shape, dtype=torch.bool), [], []
    for _ in range(k):
        top = x.masked_fill(~free, -torch.inf).amax(1, keepdim=True)
        hit = (x == top) if bug else (x == top) | x.isnan()
        best = torch.where(hit & free, lane, len(lane)).amin(1, keepdim=True)
        free &= lane != best
        ids.append(best), values.append(top)
    return torch.cat(values, 1).softmax(1).to(logits.dtype), torch.cat(ids, 1).int()


@torch.library.custom_op("r_value_router_nan_index::broken", mutates_args=())
def broken(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return _kernel(logits, k, bug=True)


@torch.library.custom_op("r_value_router_nan_index::fixed", mutates_args=())
def fixed(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return _kernel(logits, k, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, k):
    return logits.new_empty(logits.shape[0], k), logits.new_empty(logits.shape[0], k, dtype=torch.int32)


def reference(logits, k):
    values, ids = logits.float().sort(dim=-1, descending=True, stable=True)
    return values[:, :k].softmax(-1).to(logits.dtype), ids[:, :k].int()


def example():
    return torch.randn(16, 128).bfloat16(), 4


def prove(op):
    logits, k = example()
    logits[3] = torch.nan
    assert (op(logits, k)[1] < 128).all()
