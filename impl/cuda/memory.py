"""Allocates results for less host time than `torch.empty`, which takes a third of a small call."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._dynamo import guards


def allocator(shape: Sequence[int], dtype: torch.dtype, device: int) -> Callable[[], Tensor]:
    """A function that gives a new contiguous tensor on the GPU with this index."""
    sizes = tuple(shape)
    strides = tuple(math.prod(max(1, size) for size in sizes[axis + 1 :]) for axis in range(len(sizes)))
    # Inductor's own allocation, which skips the dispatcher. It knows only the current device.
    on_current_device, current_device = guards._empty_strided_cuda, torch._C._cuda_getDevice  # type: ignore[attr-defined]

    def allocate() -> Tensor:
        if current_device() == device:
            return on_current_device(sizes, strides, dtype)
        return torch.empty(sizes, dtype=dtype, device=device)

    return allocate
