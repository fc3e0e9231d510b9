"""The CUDA conversion: mark the blocks, count, sum the counts, learn nnz on the host, fill."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from impl.compressed import cpu
from impl.compressed.format import Format, Parts
from impl.compressed.plan import COMPARE, TENSORS, THREADS, plan
from impl.cuda import device_info, runs_kernels

_COPIES_FOR_A_THREAD = 4


class _Mailbox(threading.local):
    """Where compare.cu writes for the host. One for each thread is enough, since a call waits for its answer."""

    @functools.cached_property
    def verdict(self) -> Tensor:
        return torch.empty(3, dtype=torch.int64, device="cpu", pin_memory=True)


_mailbox = _Mailbox()


def compress(dense: Tensor, by_columns: bool, blocksize: Sequence[int]) -> Parts:
    if not runs_kernels(dense.device):
        return cpu.compress(dense, by_columns, blocksize)
    format, shape, dtype = Format(by_columns, tuple(blocksize)), dense.shape, dense.dtype
    format.check(shape, dtype)
    if not dense.numel():
        return format.parts_of_nothing(dense)
    device, address = dense.get_device(), dense.data_ptr()
    processors = device_info(device).multiprocessors
    mark, count, fill, matrices, slots, segments_each, units = plan(
        format, shape, dense.stride(), address % 16, dtype, processors
    )

    pattern = dense
    if mark:
        pattern = dense.new_empty(slots, dtype=torch.bool)
        mark.kernel.launch(device, mark.grid, mark.block, address, pattern.data_ptr(), mark.problem)
    offsets = dense.new_empty(matrices * segments_each + 1, dtype=torch.int64)
    count.kernel.launch(device, count.grid, count.block, pattern.data_ptr(), offsets.data_ptr(), count.problem)
    offsets.cumsum_(0)
    verdict = _mailbox.verdict
    COMPARE.launch(device, (1, 1, 1), (1024, 1, 1), offsets.data_ptr(), matrices, segments_each, verdict.data_ptr())
    compressed = format.empty_compressed(dense)  # before the wait: after it, the device idles while the host works

    torch.accelerator.current_stream(device).synchronize()
    nnz, differing, its_count = verdict.tolist()
    if differing:
        raise format.unequal_counts(shape[:-2], nnz, differing, its_count)

    plain, values = format.empty_entries(dense, nnz)
    inputs = pattern.data_ptr(), address, offsets.data_ptr()
    tensors = TENSORS.pack(*inputs, compressed.data_ptr(), plain.data_ptr(), values.data_ptr(), nnz, matrices * nnz)
    blocks_wanted = min(matrices * nnz * units // (THREADS * _COPIES_FOR_A_THREAD), 8 * processors) if mark else 0
    shares = max(1, blocks_wanted // fill.grid[0])
    fill.kernel.launch(device, (fill.grid[0], shares, 1), fill.block, tensors, fill.problem)
    return compressed, plain, values
