"""MoE routing: softmax, the top k experts (the lowest index wins a tie), and optional renormalisation. `broken` picks
on probabilities and clears a winner to 0, so once the others underflow (a lead of about 104) it picks the same
expert again."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INF = float("inf")
LOG2E = 1.4426950408889634


def _kernel(logits, k, renormalize, bug):
    assert logits.dtype in FLOATS and logits.dim() == 2, "want a half, bfloat16 or float32 matrix"
    assert 1 <= k <= logits.shape[1], "k must be between 1 and the number of experts"
    assert logits.isfinite().all(), "router logits must be finite"
    z = logits.float()
    e = ((z - z.amax(1, keepdim=True)) * LOG2E).exp2()
    key, picks = e if bug else z, []
    for _ in range(k):
        picks.append(key.argmax(1, keepdim=True))
        key = key.scatter(1, picks[-1], 0.0 if bug else -INF)
    ids = torch.cat(picks, 1)
    w = e.gather(1, ids)
    return (w * (w if renormalize else e).sum(1, keepdim=True).reciprocal()).contiguous(), ids.int().contiguous()


@torch.library.custom_op("b3_moe_topk_softmax_renorm::broken", mutates_args=())
def broken(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return _kernel(logits, k, renormalize, bug=True)


@torch.library.custom_op("b3_moe_topk_softmax_renorm::fixed", mutates_args=())
def fixed(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return _kernel(logits, k, renormalize, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, k, renormalize):
    return logits.new_empty(logits.shape[0], k, dtype=torch.float32), logits.new_empty(
        logits.shape[0], k, dtype=torch.int32
    )


def reference(logits, k, renormalize):
    ids = logits.float().argsort(dim=1, descending=True, stable=True)[:, :k]
    w = logits.float().softmax(1).gather(1, ids)
    return w / w.sum(1, keepdim=True) if renormalize else w, ids.int()


def example():
    return torch.randn(32, 16).bfloat16(), 4, True


def prove(op):
    args = example()
    args[0][7, 5] = 120
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-5, rtol=1e-4)
