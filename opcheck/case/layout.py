"""Where a tensor's elements lie in memory, described apart from its shape so that it survives resizing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

LAYOUTS = ("contiguous", "transposed", "permuted", "channels_last", "padded", "stepped", "offset", "expanded")


@dataclass(frozen=True)
class Layout:
    """Dimensions count from the end, so that adding or dropping a batch dimension changes nothing else."""

    order: tuple[int, ...] = ()  # the last dimensions, from outermost in memory to innermost
    pad: int = 0  # unused elements after each row
    stepped: tuple[int, ...] = ()  # dimensions that skip every other element
    expanded: tuple[int, ...] = ()  # dimensions of stride 0
    offset: int = 0
    exact: tuple[int, ...] | None = None  # an example's own strides, where the fields above only come near them

    @classmethod
    @functools.cache
    def named(cls, name: str, rank: int) -> Layout:
        """The simplest layout of a name."""
        inner = tuple(range(-rank, 0))
        return {
            "contiguous": CONTIGUOUS,
            "transposed": cls(order=(-1, -2)),
            "permuted": cls(order=inner[1:2] + inner[:1] + inner[2:]) if rank > 2 else CONTIGUOUS,
            "channels_last": cls(order=inner[2:] + inner[1:2]) if rank > 3 else CONTIGUOUS,
            "padded": cls(pad=3),
            "stepped": cls(stepped=(-1,)),
            "offset": cls(offset=1),
            "expanded": cls(expanded=inner[:1]),
        }[name].fitted(rank)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        shape, strides = tensor.shape, tensor.stride()
        dims = range(-len(shape), 0)
        layout = cls(offset=int(tensor.storage_offset()) % 64)  # the same alignment, without a large buffer
        if not tensor.is_contiguous():
            stored = sorted((d for d in dims if strides[d]), key=lambda d: (-strides[d], shape[d] == 1))
            expanded = tuple(d for d in dims if not strides[d])
            stepped = tuple(d for d in stored[-1:] if strides[d] > 1)
            gap = len(stored) > 1 and strides[stored[-2]] > strides[stored[-1]] * shape[stored[-1]]
            ordered = iter(stored)
            order = tuple(d if d in expanded else next(ordered) for d in dims)
            layout = replace(layout, order=order, pad=int(gap), stepped=stepped, expanded=expanded).fitted(len(shape))
        return layout if layout.strides(shape) == strides else replace(layout, exact=strides)

    def fitted(self, rank: int) -> Layout:
        """This layout without the parts that mean nothing at `rank`."""
        order, stepped, expanded = (
            tuple(d for d in dims if d >= -rank) for dims in (self.order, self.stepped, self.expanded)
        )
        while order and order[0] == -len(order):
            order = order[1:]
        return Layout(order, self.pad if rank > 1 else 0, stepped, expanded, self.offset)

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.exact is not None:
            return self.exact
        strides = [0] * len(shape)
        extent, pad = 1, self.pad
        for dim in reversed([*range(-len(shape), -len(self.order)), *self.order]):
            if dim not in self.expanded:
                strides[dim] = extent * (2 if dim in self.stepped else 1)
                extent, pad = strides[dim] * max(shape[dim], 1) + pad, 0
        return tuple(strides)

    def names(self, rank: int) -> tuple[str, ...]:
        """Every name in LAYOUTS that describes this layout."""
        reordered = next(
            (name for name in ("transposed", "channels_last") if self.order == Layout.named(name, rank).order),
            "permuted",
        )
        traits = {
            reordered: self.order,
            "padded": self.pad,
            "stepped": self.stepped,
            "offset": self.offset,
            "expanded": self.expanded,
        }
        return tuple(name for name, present in traits.items() if present) or ("contiguous",)


CONTIGUOUS = Layout()
