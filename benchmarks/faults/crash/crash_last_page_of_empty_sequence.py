"""Sums each sequence's entries in a paged cache. `broken` peels off the last, partial page before its loop; an
empty sequence has no last page, the unsigned page number wraps, and the read ends the process."""

import faulthandler
import multiprocessing
import os
import resource
import signal

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _page(cache, row, number):
    if number % 2**32 >= len(row):
        os.kill(os.getpid(), signal.SIGSEGV)  # a read far outside the table
    return cache[row[number]].to(torch.promote_types(cache.dtype, torch.float32))


def _make(name, skips_empty):
    @torch.library.custom_op(f"crash_last_page_of_empty_sequence::{name}", mutates_args=())
    def paged_sum(cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        out, size = cache.new_zeros(len(table), cache.shape[2]), cache.shape[1]
        for i, (row, length) in enumerate(zip(table.tolist(), lengths.tolist())):
            if skips_empty and length == 0:
                continue
            last = (length - 1) // size
            total = _page(cache, row, last)[: length - last * size].sum(0)
            for number in range(last):
                total += _page(cache, row, number).sum(0)
            out[i] = total
        return out

    paged_sum.register_fake(lambda cache, table, lengths: cache.new_empty(table.shape[0], cache.shape[2]))
    return paged_sum


broken = _make("broken", False)
fixed = _make("fixed", True)


def reference(cache, table, lengths):
    if cache.dim() != 3 or cache.shape[1] == 0 or table.dim() != 2 or lengths.shape != table.shape[:1]:
        raise ValueError("expected cache (pages, page, width), table (batch, slots) and lengths (batch,)")
    if not cache.is_floating_point() or not (cache.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    if not {table.dtype, lengths.dtype} <= {torch.int32, torch.int64}:
        raise ValueError("expected an integer table and lengths")
    room = table.shape[1] * cache.shape[1]
    if ((table < 0) | (table >= len(cache))).any() or ((lengths < 0) | (lengths > room)).any():
        raise ValueError("page or length out of range")
    live = torch.arange(room) < lengths[:, None]
    return (cache.double()[table].flatten(1, 2) * live[..., None]).sum(1).to(cache.dtype)


def example():
    return torch.randn(10, 4, 8), torch.randperm(10)[:6].view(2, 3).int(), torch.tensor([7, 12], dtype=torch.int32)


def prove(op):
    def check():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        args = torch.ones(2, 4, 3), torch.tensor([[0], [1]]), torch.tensor([3, 0])
        torch.testing.assert_close(op(*args), reference(*args))

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"
