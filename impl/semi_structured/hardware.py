"""Where sparse tensor cores can be used."""

import functools

import torch

from impl.cuda import runs_kernels, warn_of_fallback
from impl.semi_structured.format import FLOAT8

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.int8)


def has_sparse_cores(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == FLOAT8:
        return device.type == "cuda" and _is_at_least(device, (8, 9), "float8 tensor cores")
    return dtype in KERNEL_DTYPES and _is_recent_gpu(device)


def has_product_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether our own kernels can use those cores."""
    return has_sparse_cores(device, dtype) and runs_kernels(device)


def _is_recent_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and _is_at_least(device, (8, 0), "sparse tensor cores")


@functools.cache
def _is_at_least(device: torch.device, needed: tuple[int, int], feature: str) -> bool:
    if torch.version.hip:
        warn_of_fallback(device, f"it uses NVIDIA's {feature}, and this is a ROCm build of torch")
        return False
    capability = torch.cuda.get_device_capability(device)
    if capability < needed:
        warn_of_fallback(device, "this GPU is sm_{}{}, and {} need sm_{}{}".format(*capability, feature, *needed))
    return capability >= needed
