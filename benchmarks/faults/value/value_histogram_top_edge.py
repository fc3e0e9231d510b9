"""Counts values in equal bins over [0, 1], where the last bin includes 1 and other values are ignored. `broken`
sends a value of exactly 1 to the bin past the end, and drops it."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, bins):
    _floats(x)
    _require(1 <= bins <= 4096, "expected 1 to 4096 bins")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_value_histogram_top_edge::{name}", mutates_args=())
    def histogram(x: Tensor, bins: int) -> Tensor:
        _check(x, bins)
        counts = torch.zeros(bins, dtype=torch.int64)
        for tile in x.flatten().double().split(64):
            index = (tile[(tile >= 0) & (tile <= 1)] * bins).long()
            index = index[index < bins] if faulty else index.clamp(max=bins - 1)
            counts += torch.bincount(index, minlength=bins)
        return counts

    histogram.register_fake(lambda x, bins: x.new_empty(bins, dtype=torch.int64))
    return histogram


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, bins):
    _check(x, bins)
    scaled, edge = x.double().reshape(-1, 1) * bins, torch.arange(bins)
    return ((scaled >= edge) & ((scaled < edge + 1) | ((edge == bins - 1) & (x.reshape(-1, 1) <= 1)))).sum(0)


def example():
    return torch.rand(6, 15) * 0.98, 10


def prove(op):
    x = torch.tensor([0.0, 0.6, 1.0])
    torch.testing.assert_close(op(x, 4), reference(x, 4))
