"""Starting a worker's device, at the least cost to the other processes that share it."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from opcheck.compat import without_nvml
from opcheck.workers.limits import Deadline

_CU_CTX_SCHED_BLOCKING_SYNC, _OUT_OF_MEMORY = 4, 2  # from <cuda.h>
SECONDS_TO_WAIT_FOR_MEMORY = 15  # another process may have filled the GPU for a moment


@contextlib.contextmanager
def starting_the_driver(device: str) -> Iterator[None]:
    """A GPU's context takes up to a second to make, and needs no Python. So that is done beside the block."""
    with ThreadPoolExecutor(1) as thread:
        if _is_to_be_started(device):
            thread.submit(_make_context, torch.device(device).index or 0)
        yield


def start_device(device: str) -> None:
    if _is_to_be_started(device):
        _make_context(torch.device(device).index or 0)
        with without_nvml():
            torch.cuda.init()
            torch.cuda.device_count()  # which torch now keeps
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)


def first_uses(device: str) -> Iterator[object]:
    """CUDA loads each of torch's kernels as it is first used. These are the ones that any check or reference needs."""
    for dtype in (torch.bfloat16, torch.float32, torch.float64) if device.startswith("cuda") else ():
        x = torch.ones(4, 8, dtype=dtype, device=device, requires_grad=True)
        yield torch.stack([(x.mT.contiguous().view(torch.uint8) != 1).any()]).any().cpu()
        yield (y := (x * x + x).exp().float().softmax(-1).mean(-1).to(dtype) / 2)
        yield y.sum().backward()


def _is_to_be_started(device: str) -> bool:
    return device.startswith("cuda") and bool(torch.version.cuda) and not torch.cuda.is_initialized()


def _make_context(gpu: int) -> None:
    """An error shows again when torch starts the device."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    # By default a wait for the GPU keeps its core. On a GPU that is shared, the waits are most of a worker's time.
    driver.cuDevicePrimaryCtxSetFlags_v2(gpu, _CU_CTX_SCHED_BLOCKING_SYNC)
    ends = Deadline.after(SECONDS_TO_WAIT_FOR_MEMORY)
    while driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), gpu) == _OUT_OF_MEMORY and not ends.passed:
        time.sleep(0.2)
