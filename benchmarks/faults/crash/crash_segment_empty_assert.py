"""Maximum or minimum of the segments that offsets delimit; an empty segment gives zero. `broken` seeds the
reduction with the first element behind a fatal assertion that there is one."""

import faulthandler
import itertools
import multiprocessing
import os
import resource

import torch
from torch import Tensor


@torch.library.custom_op("h_crash_segment_empty_assert::broken", mutates_args=())
def broken(x: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    out, bounds = x.new_zeros(len(offsets) - 1), offsets.tolist()
    for i, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start == end:
            os.abort()  # a device-side assertion
        out[i] = x[start:end].max() if reduce == "max" else x[start:end].min()
    return out


@torch.library.custom_op("h_crash_segment_empty_assert::fixed", mutates_args=())
def fixed(x: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    out, bounds = x.new_zeros(len(offsets) - 1), offsets.tolist()
    for i, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start == end:
            continue
        out[i] = x[start:end].max() if reduce == "max" else x[start:end].min()
    return out


@broken.register_fake
@fixed.register_fake
def _(x, offsets, reduce):
    return x.new_empty(offsets.shape[0] - 1)


def reference(x, offsets, reduce):
    if not (x.dim() == 1 and x.is_floating_point() and reduce in ("max", "min")):
        raise ValueError("expected a float vector and max or min")
    if not (offsets.dim() == 1 and len(offsets) >= 2 and offsets.dtype in (torch.int32, torch.int64)):
        raise ValueError("expected integer offsets")
    if not ((offsets[1:] >= offsets[:-1]).all() and offsets[0] >= 0 and offsets[-1] <= len(x)):
        raise ValueError("expected sorted offsets in range")
    parts = x.tensor_split(offsets.tolist())[1:-1]
    return torch.stack([getattr(part, reduce)() if len(part) else x.new_zeros(()) for part in parts])


def example():
    return torch.randn(16), torch.tensor([0, 4, 9, 16]), "max"


def _in_child(op, *args):
    def check():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.testing.assert_close(op(*args), reference(*args))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"


def prove(op):
    _in_child(op, torch.randn(4), torch.tensor([0, 2, 2, 4]), "max")
