"""Whether our kernels can run on a GPU. Where they cannot, callers use torch's own ops and the user is told once."""

import functools
import warnings

import torch

from impl.cuda import compiler

_OLDEST_CAPABILITY = (7, 0)  # for `__match_any_sync` and `__nanosleep`
_warned_devices: set[torch.device] = set()


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    obstacle = _obstacle(device)
    if obstacle:
        warn_of_fallback(device, obstacle)
    return obstacle is None


def warn_of_fallback(device: torch.device, reason: str) -> None:
    """Only the first reason for each device is given."""
    if device not in _warned_devices:
        _warned_devices.add(device)
        warnings.warn(f"impl falls back to a slower path on {device}, with the same results: {reason}", stacklevel=2)


def _obstacle(device: torch.device) -> str | None:
    if torch.version.hip:
        return "its kernels are written for CUDA, and this is a ROCm build of torch"
    major, minor = capability = torch.cuda.get_device_capability(device)
    if capability < _OLDEST_CAPABILITY:
        return f"its kernels need sm_70 or later, and this GPU is sm_{major}{minor}"
    try:
        if capability not in compiler.supported_capabilities():
            return "NVRTC {}.{} cannot compile for sm_{}{}".format(*compiler.nvrtc_version(), major, minor)
    except compiler.CompileError as error:
        return str(error)
    return None
