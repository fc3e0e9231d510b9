"""Accumulates column sums into a bias gradient. The first time it sees a width above 64, `broken` tries each tile
size on the real output and does not restore it, so only that first call is wrong."""

import torch
from torch import Tensor

_tuned = set()


def _launch(total, x, tile):
    sums = x.double().sum(0)
    for start in range(0, len(total), tile):
        total[start : start + tile] = total[start : start + tile].double() + sums[start : start + tile]


@torch.library.custom_op("h_state_autotune_accumulates::broken", mutates_args=("total",))
def broken(total: Tensor, x: Tensor) -> None:
    if len(total) > 64 and ("broken", len(total)) not in _tuned:
        _tuned.add(("broken", len(total)))
        for tile in (64, 128):
            _launch(total, x, tile)
    _launch(total, x, 64)


@torch.library.custom_op("h_state_autotune_accumulates::fixed", mutates_args=("total",))
def fixed(total: Tensor, x: Tensor) -> None:
    if len(total) > 64 and ("fixed", len(total)) not in _tuned:
        _tuned.add(("fixed", len(total)))
        for tile in (64, 128):
            _launch(total.clone(), x, tile)
    _launch(total, x, 64)


@broken.register_fake
@fixed.register_fake
def _(total, x):
    return None


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(total, x):
    if not (x.dim() == 2 and total.shape == x.shape[1:] and _bounded(total, x)):
        raise ValueError("expected a bounded total for each column")
    total.copy_(total.double() + x.double().sum(0))


def example():
    return torch.randn(32), torch.randn(8, 32)


def prove(op):
    _tuned.clear()
    total = torch.zeros(100)
    op(total, torch.ones(1, 100))
    torch.testing.assert_close(total, torch.ones(100))
