"""Gathers one logit for each row; negative labels count from the end. `broken` normalises negative labels in the
caller's tensor."""

import torch
from torch import Tensor


@torch.library.custom_op("h_schema_gather_rewrites_indices::broken", mutates_args=())
def broken(logits: Tensor, labels: Tensor) -> Tensor:
    index = labels.long().remainder_(logits.shape[1]) if (labels < 0).any() else labels.long()
    return logits.new_empty(labels.shape).copy_(logits.gather(1, index[:, None])[:, 0])


@torch.library.custom_op("h_schema_gather_rewrites_indices::fixed", mutates_args=())
def fixed(logits: Tensor, labels: Tensor) -> Tensor:
    index = labels.long().remainder(logits.shape[1]) if (labels < 0).any() else labels.long()
    return logits.new_empty(labels.shape).copy_(logits.gather(1, index[:, None])[:, 0])


@broken.register_fake
@fixed.register_fake
def _(logits, labels):
    return logits.new_empty(labels.shape)


def reference(logits, labels):
    if not (logits.dim() == 2 and logits.shape[1] and labels.shape == logits.shape[:1]):
        raise ValueError("expected one label for each row")
    if labels.dtype not in (torch.int32, torch.int64):
        raise ValueError("expected integer labels")
    if not (((labels >= -logits.shape[1]) & (labels < logits.shape[1])).all()):
        raise ValueError("expected labels in range")
    return logits[torch.arange(len(logits)), labels]


def example():
    return torch.randn(8, 16), torch.randint(16, (8,))


def prove(op):
    labels = torch.tensor([0, -1])
    op(torch.randn(2, 4), labels)
    torch.testing.assert_close(labels, torch.tensor([0, -1]))
