"""Per-token cross entropy for evaluation, with label smoothing and logit soft-capping. `broken` sums the smoothing
term before the cap is applied. Trigger: label_smoothing > 0 together with a softcap that bites; either option alone
is right."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 512


def _kernel(logits, target, label_smoothing, softcap, bug):
    assert (
        logits.dim() == 2
        and logits.is_floating_point()
        and target.shape == logits.shape[:1]
        and target.dtype == torch.int64
    )
    V, live = logits.shape[1], target != -100
    assert V > 0 and 0 <= label_smoothing <= 1 and (softcap is None or softcap > 0)
    assert bool((~live | (target >= 0) & (target < V)).all())
    cap = (lambda z: z) if softcap is None else (lambda z: softcap * (z / softcap).tanh())
    lse, total = torch.full((len(logits),), -torch.inf), 0
    for n in range(0, V, BLOCK):
        raw = logits[:, n : n + BLOCK].float()
        z = cap(raw)
        lse, total = torch.logaddexp(lse, z.logsumexp(1)), total + (raw if bug else z).sum(1)
    loss = lse - cap(logits.gather(1, (target * live)[:, None])[:, 0].float())
    if label_smoothing > 0:
        loss = loss * (1 - label_smoothing) + label_smoothing * (lse - total / V)
    return torch.where(live, loss, 0)


@torch.library.custom_op("b_scalar_smoothing_with_softcap::broken", mutates_args=())
def broken(logits: Tensor, target: Tensor, label_smoothing: float = 0.0, softcap: float | None = None) -> Tensor:
    return _kernel(logits, target, label_smoothing, softcap, bug=True)


@torch.library.custom_op("b_scalar_smoothing_with_softcap::fixed", mutates_args=())
def fixed(logits: Tensor, target: Tensor, label_smoothing: float = 0.0, softcap: float | None = None) -> Tensor:
    return _kernel(logits, target, label_smoothing, softcap, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, target, label_smoothing=0.0, softcap=None):
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def reference(logits, target, label_smoothing=0.0, softcap=None):
    z = logits.float()
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return F.cross_entropy(z, target, label_smoothing=label_smoothing, reduction="none")


def example():
    target = torch.randint(2000, (24,))
    target[:3] = -100
    return (torch.randn(24, 2000) * 8 - 15).bfloat16(), target, 0.0, 30.0


def prove(op):
    args = *example()[:2], 0.1, 30.0
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-3, rtol=1e-3)
