"""Torch's global settings. An op that leaves one changed alters what the rest of its caller's program computes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """The caller's autocast is for the op and the reference, and not for the work of judging them."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@dataclass(frozen=True)
class Tf32Settings:
    """Torch has an old and a new way to set them, and reading one raises once the other has been used."""

    products: str | None  # in the old way; None if the caller has used the new one
    everywhere: str
    products_on_cuda: str
    products_on_cpu: str

    @classmethod
    def here(cls) -> Tf32Settings:
        try:
            products = torch.get_float32_matmul_precision()
        except RuntimeError:
            products = None
        return cls(products, *(owner.fp32_precision for owner in _tf32_owners()))

    def apply(self) -> None:
        if self.products not in (None, "highest"):
            torch.set_float32_matmul_precision(self.products)
        for owner, value in zip(_tf32_owners(), (self.everywhere, self.products_on_cuda, self.products_on_cpu)):
            if owner.fp32_precision != value:
                owner.fp32_precision = value
        # By default cuDNN takes TF32 for some layouts and not for others. A caller who wants it has it for products.
        torch.backends.cudnn.allow_tf32 = self.products_on_cuda == "tf32"


def _tf32_owners() -> list[Any]:
    return [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
