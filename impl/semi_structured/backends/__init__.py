"""The back ends. Each is a module that owns a packed form, and multiplies by it on sparse tensor cores."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from impl.semi_structured.backends import cusparselt, native

Shape = tuple[int, int]


class Backend(Protocol):
    INNER_TENSORS: tuple[str, ...]  # the subclass's attribute for each packed tensor

    def pack(self, dense: Tensor) -> list[Tensor]: ...

    def unpack(self, packed: Sequence[Tensor], shape: Shape, dtype: torch.dtype, rows: range, columns: range) -> Tensor:
        """A block of the dense matrix, starting at multiples of 128."""

    def convert(self, packed: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor] | None:
        """A copy for another device or dtype, or None if that takes packing again."""

    def check(self, packed: Sequence[Tensor], shape: Shape, dtype: torch.dtype) -> None:
        """Refuses tensors that `pack` cannot have made from such a matrix."""

    def linear(
        self,
        x: Tensor,
        packed: Sequence[Tensor],
        shape: Shape,
        bias: Tensor | None,
        activation: str | None,
        alpha: float,
    ) -> Tensor:
        """For non-empty operands of a device and dtype that have sparse tensor cores."""


BACKENDS: dict[str, Backend] = {"native": native, "cusparselt": cusparselt}


def find_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"unknown 2:4 back end {name!r}; the choices are {', '.join(map(repr, BACKENDS))}")
    return BACKENDS[name]
