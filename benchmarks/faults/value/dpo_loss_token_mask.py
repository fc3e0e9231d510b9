"""DPO loss for each pair; the first half of the batch is chosen, the second rejected. `broken` reduces the mask to a
start and a length, so it scores the wrong tokens when the mask has a hole, as in a dialogue with several turns."""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTS = (torch.int32, torch.int64)
INF = float("inf")
LOG2E = 1.4426950408889634


def _kernel(logits, labels, mask, ref_logps, beta, bug):
    assert logits.dtype in FLOATS and ref_logps.dtype == torch.float32, "unsupported dtype"
    assert labels.dtype in INTS and mask.dtype == torch.bool, "want integer labels and a bool mask"
    assert logits.dim() == 3 and labels.shape == mask.shape == logits.shape[:2], "bad shapes"
    B, T, V = logits.shape
    assert B % 2 == 0 and V > 0 and ref_logps.shape == (B,), "want chosen and rejected halves, and a vocabulary"
    assert 0 < beta < 1e30, "beta must be positive"
    assert ((labels >= 0) & (labels < V))[mask].all(), "a scored label is out of range"
    assert (logits[mask].float().abs() < 1e30).all() and ref_logps.isfinite().all(), (
        "scored values must be finite, below 1e30"
    )
    if bug:
        since = (mask.cumsum(1) > 0).cumsum(1)
        mask = (since > 0) & (since <= mask.sum(1, keepdim=True))
    m, den = torch.full((B, T), -INF), torch.zeros(B, T)
    for j in range(0, V, 256):
        z = logits[..., j : j + 256].float()
        new = torch.maximum(m, z.amax(2))
        m, den = new, den * ((m - new) * LOG2E).exp2() + ((z - new[..., None]) * LOG2E).exp2().sum(2)
    hit = logits.gather(2, labels.long().clamp(0, V - 1)[..., None])[..., 0].float()
    ratio = torch.where(mask, (hit - m) - den.log(), 0).sum(1) - ref_logps
    gap = beta * (ratio[: B // 2] - ratio[B // 2 :])
    return (-gap).clamp(min=0) + (-gap.abs()).exp().log1p()


@torch.library.custom_op("b3_dpo_loss_token_mask::broken", mutates_args=())
def broken(logits: Tensor, labels: Tensor, mask: Tensor, ref_logps: Tensor, beta: float) -> Tensor:
    return _kernel(logits, labels, mask, ref_logps, beta, bug=True)


@torch.library.custom_op("b3_dpo_loss_token_mask::fixed", mutates_args=())
def fixed(logits: Tensor, labels: Tensor, mask: Tensor, ref_logps: Tensor, beta: float) -> Tensor:
    return _kernel(logits, labels, mask, ref_logps, beta, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, labels, mask, ref_logps, beta):
    return ref_logps.new_empty(logits.shape[0] // 2)


def reference(logits, labels, mask, ref_logps, beta):
    logp = logits.float().log_softmax(2).gather(2, labels.long().masked_fill(~mask, 0)[..., None])[..., 0]
    chosen, rejected = (logp.masked_fill(~mask, 0).sum(1) - ref_logps).reshape(2, len(logits) // 2)
    return -F.logsigmoid(beta * (chosen - rejected))


def example():
    t = torch.arange(24)
    mask = (t >= torch.tensor([4, 6, 3, 4, 6, 3])[:, None]) & (t < torch.tensor([24, 20, 17, 19, 24, 22])[:, None])
    return (
        torch.randn(6, 24, 512).bfloat16(),
        torch.randint(512, (6, 24)),
        mask,
        mask.sum(1) * -6.7 + torch.randn(6),
        0.1,
    )


def prove(op):
    args = example()
    args[2][:, 8:13] = False
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-3, rtol=1e-3)
