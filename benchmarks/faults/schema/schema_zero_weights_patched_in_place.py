"""Entropy of rows of non-negative weights. Zeros become ones before the logarithm; `broken` does that in its widened
copy, which for float64 is the input itself, so a float64 input that holds a zero is changed."""

import math

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, copy):
    @torch.library.custom_op(f"schema_zero_weights_patched_in_place::{name}", mutates_args=())
    def entropy(p: Tensor) -> Tensor:
        work = p.to(torch.float64, copy=copy)
        if (zero := work == 0).any():
            work[zero] = 1.0
        total = sum((tile * tile.log2()).sum(-1) for tile in work.split(64, -1))
        return p.new_empty(p.shape[:-1]).copy_(total * -math.log(2))

    entropy.register_fake(lambda p: p.new_empty(p.shape[:-1]))
    return entropy


broken = _make("broken", False)
fixed = _make("fixed", True)


def reference(p):
    if p.dim() < 1 or not p.is_floating_point() or not ((p >= 0) & (p <= 1)).all():
        raise ValueError("expected float rows of weights from 0 to 1")
    return torch.special.entr(p.double()).sum(-1).to(p.dtype)


def example():
    return (torch.randn(8, 16).softmax(-1),)


def prove(op):
    p = torch.tensor([[0.5, 0.0, 0.5]], dtype=torch.float64)
    before = p.clone()
    op(p)
    torch.testing.assert_close(p, before)
