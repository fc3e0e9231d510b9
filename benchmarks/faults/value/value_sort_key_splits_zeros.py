"""Stable argsort of each row by integer keys made from the float bits. `broken` orders -0.0 before 0.0, although
the two are equal and must stay in their original order."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, canonical):
    @torch.library.custom_op(f"value_sort_key_splits_zeros::{name}", mutates_args=())
    def argsort(x: Tensor) -> Tensor:
        key = x
        if x.is_floating_point():
            bits = canonical(x.double()).view(torch.int64)
            key = torch.where(bits < 0, bits ^ (2**63 - 1), bits).masked_fill(x.isnan(), 2**63 - 1)
        return x.new_empty(x.shape, dtype=torch.int64).copy_(key.argsort(dim=-1, stable=True))

    argsort.register_fake(lambda x: x.new_empty(x.shape, dtype=torch.int64))
    return argsort


broken = _make("broken", lambda x: x)
fixed = _make("fixed", lambda x: x + 0.0)


def reference(x):
    return x.argsort(dim=-1, stable=True)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x = torch.tensor([[0.0, -0.0, 1.0]])
    torch.testing.assert_close(op(x), reference(x))
