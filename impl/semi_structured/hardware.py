"""Where sparse tensor cores can be used."""

import functools
import warnings

import torch

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.int8)


def has_sparse_cores(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in KERNEL_DTYPES and _is_recent_gpu(device)


@functools.cache  # which also makes the warning appear once
def _is_recent_gpu(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        warnings.warn(
            f"{device} is sm_{major}{minor}, and sparse tensor cores need sm_80 or later: "
            "2:4 products will be correct, but slower than dense ones",
            stacklevel=2,
        )
    return major >= 8
