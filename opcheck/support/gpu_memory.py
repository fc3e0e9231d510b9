"""Leaving a GPU's memory to the other processes on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

WORTH_GIVING_BACK = 2**28  # bytes; freeing memory holds up every process that uses the GPU


@contextlib.contextmanager
def taking_at_most(share: float, device: str) -> Iterator[None]:
    """Of the memory that is free now. Past that, torch raises. What the block has cached is given back."""
    index = torch.device(device).index or 0
    fraction, (free, total) = torch.cuda.get_per_process_memory_fraction(index), torch.cuda.mem_get_info(index)
    allowed = (torch.cuda.memory_reserved(index) + share * free) / total
    torch.cuda.set_per_process_memory_fraction(min(allowed, fraction), index)
    try:
        yield
    finally:
        torch.cuda.synchronize(device)
        torch.cuda.set_per_process_memory_fraction(fraction, index)
        if torch.cuda.memory_reserved(index) > WORTH_GIVING_BACK:
            torch.cuda.empty_cache()
