"""Starting a worker's device, at the least cost to the other processes that share it."""

from __future__ import annotations

import ctypes

import torch

from opcheck.compat import without_nvml

_CU_CTX_SCHED_YIELD = 2  # from <cuda.h>


def start_device(device: str) -> None:
    if device.startswith("cuda") and torch.version.cuda and not torch.cuda.is_initialized():
        _yield_while_waiting(torch.device(device).index or 0)
        with without_nvml():
            torch.cuda.init()
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)  # this creates a GPU's context


def _yield_while_waiting(gpu: int) -> None:
    """By default a wait for the GPU keeps its core. On a GPU that is shared, the waits are most of a worker's time."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxSetFlags_v2(gpu, _CU_CTX_SCHED_YIELD)
