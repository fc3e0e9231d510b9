"""A strided tensor as data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from opcheck.case.layout import CONTIGUOUS, Layout
from opcheck.case.values import Explicit, Fill, Shape, realise
from opcheck.support.tensors import inexact, strided, widen

MOST_SHOWN = 16  # values of a tensor
Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Dense:
    shape: Shape
    dtype: torch.dtype
    values: Fill | Explicit = field(default_factory=Fill)
    layout: Layout = CONTIGUOUS

    @classmethod
    def of(cls, tensor: torch.Tensor, layout: Layout | None = None) -> Dense:
        layout = Layout.of(tensor) if layout is None else layout.fitted(tensor.dim())
        return cls(tuple(tensor.shape), tensor.dtype, Explicit.of(tensor), layout)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides(self.shape)

    @property
    def traits(self) -> tuple[str, ...]:
        return self.layout.names(len(self.shape))

    @property
    def recipe(self) -> Fill | None:
        """What a saved case holds in place of the values, if anything."""
        return self.values if isinstance(self.values, Fill) and self.values.is_saved else None

    def tensor(self) -> torch.Tensor:
        """The values that the op sees, on the CPU. It is shared, so do not write to it."""
        values = realise(self.values, self.shape, self.dtype)
        if self.layout.expanded and self.numel:
            for dim in self.layout.expanded:
                values = values.narrow(dim, 0, 1)
            return values.expand(self.shape)
        return values

    def build(
        self, device: str = "cpu", *, padding: float = 0, guard: int = 0, transform: Transform | None = None
    ) -> torch.Tensor:
        """A new tensor with this layout. `transform` changes floating-point values first, on the device."""
        # Without waiting: on a GPU that several processes share, each wait can cost milliseconds.
        values = self.tensor().to(device, non_blocking=device.startswith("cuda"))
        if transform and inexact(self.dtype):
            values = transform(values)
        if self.layout == CONTIGUOUS and not guard:  # most are, and they have no padding to fill
            return values.detach().clone(memory_format=torch.contiguous_format)
        return strided(values, self.strides, self.layout.offset, padding, guard)

    def with_layout(self, layout: Layout) -> Dense:
        values = Explicit.of(self.tensor()) if self.layout.expanded else self.values
        return replace(self, layout=layout, values=values)

    def with_values(self, values: torch.Tensor) -> Dense:
        if values.shape == self.shape:
            return replace(self, dtype=values.dtype, values=Explicit.of(values))
        return Dense.of(values, self.layout)

    def shown_values(self) -> str:
        """Nothing where they are too many to read."""

        def shown(item: object) -> str:
            if isinstance(item, list):
                return f"[{', '.join(map(shown, item))}]"
            return f"{item:.6g}" if isinstance(item, float | complex) else str(item)

        return shown(widen(self.tensor()).tolist()) if 0 < self.numel <= MOST_SHOWN else ""

    def describe(self) -> str:
        text = f"{dtype_name(self.dtype)}{list(self.shape)}"
        if self.layout != CONTIGUOUS:
            text += f" strides {self.strides}" + (f" offset {self.layout.offset}" if self.layout.offset else "")
        return text


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
