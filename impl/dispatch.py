"""What torch's machinery wants of the call in progress, so that a public function can choose its route."""

import contextlib
from typing import Any

import torch
from torch import Tensor, strided
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from impl import compat

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain_cuda_call(*tensors: Tensor) -> bool:
    """Whether the dispatcher would do nothing with these strided tensors but call the CUDA implementation.

    Going through it then only costs time: as much as a kernel launch, in calls that are bound by the host.
    """
    if is_inside_compile():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or (recording and tensor.requires_grad):
            return False
        if tensor.is_neg() or tensor.is_conj():
            return False
    return tensors[-1].is_cuda and not (is_watched() or compat.has_function_mode())


def is_watched() -> bool:
    """Whether a dispatch mode, the profiler or a transform wants to see each op. Dynamo cannot trace this."""
    return (
        compat.count_dispatch_modes() > 0
        or compat.is_profiling()
        or compat.has_functorch_transform()
        or compat.has_dual_level()
        or compat.is_jit_tracing()
    )


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor whose memory holds its values, at its strides."""
    return type(tensor) in PLAIN_TYPES and tensor.layout is strided and not (tensor.is_nested or tensor.is_neg())


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `jit.trace` is at work. They know only aten's ops."""
    return compat.has_functorch_transform() or compat.has_dual_level() or torch.jit.is_tracing()


def is_inside_compile() -> bool:
    """Also true after a graph break, where Dynamo would go on to trace an operator's Python implementation."""
    return is_compiling() or compat.dynamo_frame_callback() is not None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if compat.is_any_autocast_enabled():
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def refuse_tangents(name: str, *tensors: Tensor) -> None:
    """Torch drops the tangents of a library operator's arguments without a word."""
    if compat.has_dual_level() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"{name} has no forward-mode derivative")
