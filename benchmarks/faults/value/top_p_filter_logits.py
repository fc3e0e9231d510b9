"""Top-p filter with one p a row. A token stays if the strictly likelier tokens hold less than p; the likeliest always
stay, and p = 1 keeps all. The rest become -inf. `broken` lacks the floor of one token, so a row with p = 0 (greedy)
loses every token."""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INF = float("inf")
LOG2E = 1.4426950408889634


def _kernel(logits, top_p, bug):
    assert logits.dtype in FLOATS and top_p.dtype == torch.float32, "unsupported dtype"
    assert logits.dim() == 2 and logits.shape[1] > 0 and top_p.shape == logits.shape[:1], "bad shapes"
    assert ((top_p >= 0) & (top_p <= 1)).all(), "top_p must be in [0, 1]"
    assert (logits < INF).all() and (logits > -INF).any(1).all(), "no NaN or +inf, and a finite logit in each row"
    z = logits.float().sort(1, descending=True).values
    mass = ((z - z[:, :1]) * LOG2E).exp2().cumsum(1, dtype=torch.float64)  # a wide scan, for long vocabularies
    count = (F.pad(mass[:, :-1], (1, 0)) < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    count = count if bug else count.clamp(min=1)
    pivot = F.pad(z, (1, 0), value=INF).gather(1, count).masked_fill(top_p[:, None] == 1, -INF)
    return logits.masked_fill(logits.float() < pivot, -INF).contiguous()


@torch.library.custom_op("b3_top_p_filter_logits::broken", mutates_args=())
def broken(logits: Tensor, top_p: Tensor) -> Tensor:
    return _kernel(logits, top_p, bug=True)


@torch.library.custom_op("b3_top_p_filter_logits::fixed", mutates_args=())
def fixed(logits: Tensor, top_p: Tensor) -> Tensor:
    return _kernel(logits, top_p, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, top_p):
    return logits.new_empty(logits.shape)


def reference(logits, top_p):
    neg = -logits.double().contiguous()
    ranked = neg.sort(1).values
    above = F.pad((-ranked).softmax(1).cumsum(1), (1, 0)).gather(1, torch.searchsorted(ranked, neg))
    p = top_p[:, None].double()
    return torch.where((above < p) | (above == 0) | (p == 1), logits, -INF)


def example():
    return (torch.randn(6, 512) * 3).half(), torch.tensor([0.9, 0.95, 0.8, 0.7, 0.9, 0.6])


def prove(op):
    args = example()
    args[1][2] = 0
    torch.testing.assert_close(op(*args), reference(*args), atol=0, rtol=0)
