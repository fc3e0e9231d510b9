"""Allocates results for less host time than `torch.empty`, which takes a third of a small call."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from impl import compat


def allocator(shape: Sequence[int], dtype: torch.dtype, device: int) -> Callable[[], Tensor]:
    """A function that gives a new contiguous tensor on the GPU with this index."""
    sizes = tuple(shape)
    strides = tuple(math.prod(max(1, size) for size in sizes[axis + 1 :]) for axis in range(len(sizes)))
    # Inductor's own allocation, which skips the dispatcher. It knows only the current device.
    on_current_device, current_device = compat.cuda_empty_strided, compat.cuda_current_device

    def allocate() -> Tensor:
        if current_device() == device:
            return on_current_device(sizes, strides, dtype)
        return torch.empty(sizes, dtype=dtype, device=device)

    return allocate
