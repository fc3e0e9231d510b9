"""The back ends. Each owns a packed form, and multiplies by it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from impl.semi_structured.backends import cusparselt, native
from impl.semi_structured.backends.float8 import Float8
from impl.semi_structured.epilogue import Product

Shape = tuple[int, int]


class Backend(Protocol):
    INNER_TENSORS: tuple[str, ...]  # the subclass's attribute for each packed tensor

    def pack(self, dense: Tensor) -> list[Tensor]: ...

    def unpack(self, packed: Sequence[Tensor], shape: Shape, dtype: torch.dtype, rows: range, columns: range) -> Tensor:
        """A block of the dense matrix, starting at multiples of 128."""

    def to_stored(self, packed: Sequence[Tensor], shape: Shape, dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors of the stored form, which storage.py describes."""

    def from_stored(self, stored: dict[str, Tensor]) -> list[Tensor]: ...

    def convert(self, packed: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor] | None:
        """A copy for another device or dtype, or None if that takes packing again."""

    def check(self, packed: Sequence[Tensor], shape: Shape, dtype: torch.dtype) -> None:
        """Refuses tensors that `pack` cannot have made from such a matrix."""

    def prepare(self, x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device) -> Product | None:
        """The product for non-empty operands of this kind, or None if it takes the slower path."""

    def prepare_transposed(
        self, x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device
    ) -> Product | None:
        """The same for `x @ W`, which sums along the weight's rows."""


BACKENDS: dict[str, Backend] = {
    "native": native,
    "cusparselt": cusparselt,
    "float8": Float8(fast_accum=False),
    "float8_fast_accum": Float8(fast_accum=True),
}


def find_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"unknown 2:4 back end {name!r}; the choices are {', '.join(map(repr, BACKENDS))}")
    return BACKENDS[name]


def computes_in_float8(name: str) -> bool:
    return isinstance(BACKENDS[name], Float8)
