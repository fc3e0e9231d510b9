"""Repetition penalty for the tokens each request has seen (-1 pads the history). `broken` stages the token ids as
16-bit values. Trigger: a vocabulary past 65536 with a seen id of 65536 or more; the penalty lands on id - 65536."""

import torch
from torch import Tensor

BLOCK = 8192


def _kernel(logits, history, penalty, bug):
    assert logits.dim() == history.dim() == 2 and len(history) == len(logits) and penalty.shape == logits.shape[:1]
    assert logits.is_floating_point() and history.dtype in (torch.int32, torch.int64) and penalty.dtype == torch.float32
    assert bool(((history >= -1) & (history < logits.shape[1])).all()) and bool((penalty > 0).all())
    row, col = (history >= 0).nonzero(as_tuple=True)
    ids = history[row, col].to(torch.uint16 if bug else torch.int32).long()
    seen, out = torch.zeros(logits.shape, dtype=torch.bool), logits.new_empty(logits.shape)
    seen[row, ids] = True
    for n in range(0, logits.shape[1], BLOCK):
        z, p = logits[:, n : n + BLOCK].float(), torch.where(seen[:, n : n + BLOCK], penalty[:, None], 1)
        out[:, n : n + BLOCK] = torch.where(z > 0, z / p, z * p)
    return out


@torch.library.custom_op("b_large_penalty_token_uint16::broken", mutates_args=())
def broken(logits: Tensor, history: Tensor, penalty: Tensor) -> Tensor:
    return _kernel(logits, history, penalty, bug=True)


@torch.library.custom_op("b_large_penalty_token_uint16::fixed", mutates_args=())
def fixed(logits: Tensor, history: Tensor, penalty: Tensor) -> Tensor:
    return _kernel(logits, history, penalty, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, history, penalty):
    return logits.new_empty(logits.shape)


def reference(logits, history, penalty):
    out = logits.float().clone()
    for b in range(len(out)):
        ids = history[b][history[b] >= 0].long().unique()
        out[b, ids] = torch.where(out[b, ids] > 0, out[b, ids] / penalty[b], out[b, ids] * penalty[b])
    return out.to(logits.dtype)


def example(vocab=32000):
    history = torch.randint(vocab, (4, 48))
    history[1, 30:] = -1
    return torch.randn(4, vocab) * 3, history, torch.tensor([1.1, 1.3, 1.0, 1.2])


def prove(op):
    args = example(128256)
    torch.testing.assert_close(op(*args), reference(*args))
