"""Bucket of each value among sorted edges, with NaN in the last. For float16 `broken` looks the magnitude's bits up
in a table that ends at infinity, so a float16 NaN reads past it and ends the process."""

import faulthandler
import multiprocessing
import os
import resource
import signal

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _search(x, edges):
    low, high = torch.zeros(x.shape, dtype=torch.int64), torch.full(x.shape, len(edges))
    for _ in range(len(edges).bit_length()):
        middle = (low + high) // 2
        right = ~(x <= edges[middle.clamp(max=len(edges) - 1)]) & (low < high)
        low, high = torch.where(right, middle + 1, low), torch.where(right, high, middle)
    return low


def _make(name, entries):
    magnitudes = torch.arange(entries).short().view(torch.float16).float()

    @torch.library.custom_op(f"crash_half_nan_outside_lookup::{name}", mutates_args=())
    def bucket(x: Tensor, edges: Tensor) -> Tensor:
        if x.dtype == torch.float16:
            bits = x.view(torch.int16).long()
            if ((bits & 0x7FFF) >= entries).any():
                os.kill(os.getpid(), signal.SIGSEGV)  # a read past the table
            x = magnitudes[bits & 0x7FFF] * torch.where(bits < 0, -1, 1)
        return x.new_empty(x.shape, dtype=torch.int64).copy_(_search(x.double(), edges.double()))

    bucket.register_fake(lambda x, edges: x.new_empty(x.shape, dtype=torch.int64))
    return bucket


broken = _make("broken", 0x7C01)
fixed = _make("fixed", 0x8000)


def reference(x, edges):
    if edges.dim() != 1 or x.dtype != edges.dtype or not x.is_floating_point():
        raise ValueError("expected values and a vector of edges of one float dtype")
    if not edges.isfinite().all() or (edges[1:] < edges[:-1]).any():
        raise ValueError("edges must be finite and sorted")
    return len(edges) - (x[..., None] <= edges).sum(-1)


def example():
    return torch.randn(8, 16), torch.linspace(-2, 2, 9)


def prove(op):
    def check():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        args = torch.tensor([0.5, torch.nan]).half(), torch.tensor([0.0, 1.0]).half()
        torch.testing.assert_close(op(*args), reference(*args))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"
