"""Subtracts a slope times the distance from the last key. `broken` builds positions in the dtype of the scores, in
which neighbouring positions past 256 (bfloat16) or 2048 (float16) collapse."""

import torch


def broken(scores, slope):
    position = torch.arange(scores.shape[-1]).to(scores.dtype)
    return (scores.double() - slope * (position[-1] - position).double()).to(scores.dtype)


def fixed(scores, slope):
    position = torch.arange(scores.shape[-1]).to(torch.float64)
    return (scores.double() - slope * (position[-1] - position).double()).to(scores.dtype)


def reference(scores, slope):
    if not (scores.dim() >= 1 and scores.shape[-1] and scores.is_floating_point()):
        raise ValueError("expected non-empty float rows")
    if not (abs(slope) <= 100):
        raise ValueError("expected a moderate slope")
    distance = torch.arange(scores.shape[-1], dtype=torch.float64).flip(0)
    return (scores.double() - slope * distance).to(scores.dtype)


def example():
    return torch.randn(2, 4, 32), 0.25


def prove(op):
    args = torch.zeros(600, dtype=torch.bfloat16), 0.5
    torch.testing.assert_close(op(*args), reference(*args))
