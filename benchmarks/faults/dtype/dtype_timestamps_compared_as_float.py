"""Counts the boundaries at or below each integer timestamp. `broken` compares in float32, which cannot tell
neighbouring integers apart above 2**24."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _check(times, boundaries):
    _require(times.dtype == boundaries.dtype and times.dtype in (torch.int32, torch.int64), "expected integers")
    _require(boundaries.dim() == 1 and (boundaries[1:] >= boundaries[:-1]).all(), "boundaries must be sorted")


def _make(name, load):
    @torch.library.custom_op(f"exotic_dtype_timestamps_compared_as_float::{name}", mutates_args=())
    def bucket(times: Tensor, boundaries: Tensor) -> Tensor:
        _check(times, boundaries)
        count = times.new_zeros(times.shape, dtype=torch.int64)
        for tile in boundaries.split(8):
            count += (load(tile) <= load(times)[..., None]).sum(-1)
        return count

    bucket.register_fake(lambda times, boundaries: times.new_empty(times.shape, dtype=torch.int64))
    return bucket


broken, fixed = _make("broken", Tensor.float), _make("fixed", Tensor.long)


def reference(times, boundaries):
    _check(times, boundaries)
    return torch.bucketize(times.contiguous(), boundaries.contiguous(), right=True)


def example():
    return torch.randint(1000, (4, 7)), torch.arange(50, 1000, 100)


def prove(op):
    args = torch.tensor([1_700_000_000]), torch.tensor([0, 1_700_000_001])
    torch.testing.assert_close(op(*args), reference(*args))
