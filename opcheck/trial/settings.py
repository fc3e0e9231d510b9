"""Torch's global settings. An op that leaves one changed alters what the rest of its caller's program computes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch


def global_settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Each with its getter and its setter."""

    def attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        return partial(getattr, owner, name), partial(setattr, owner, name)

    return {
        "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "number of threads": (torch.get_num_threads, torch.set_num_threads),
        "precision of float32 products": attribute(torch.backends.cuda.matmul, "fp32_precision"),
        "precision of float32 convolutions": attribute(torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    }


@contextlib.contextmanager
def settings_restored(changed: list[str]) -> Iterator[None]:
    """The list gets the names of the settings that the block has left changed."""
    before = [(name, get, put, get()) for name, (get, put) in global_settings().items()]
    try:
        yield
    finally:
        for name, get, put, value in before:
            if get() != value:
                changed.append(name)
                put(value)
