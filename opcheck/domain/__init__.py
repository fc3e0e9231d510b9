"""The words in which a spec says what its arguments may be."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from opcheck.case import FORMATS, KINDS, LAYOUTS, PATTERNS, Fill, Input
from opcheck.case.call import Sizes
from opcheck.case.values import MATRIX_PATTERNS, UNIQUE_PATTERNS
from opcheck.domain.formulas import Dim, Formula, Size, batch, ceil_div
from opcheck.errors import UsageError, require_known, require_type

__all__ = ["Computed", "Dim", "Formula", "OneOf", "Param", "Size", "SparseTensor", "Tensor", "batch", "ceil_div"]


@dataclass(frozen=True, init=False)
class Computed:
    """An argument, or a bound of a tensor's values, that follows from other arguments.

    The function is given the arguments named in `of`, by default those that its own parameters are named after.
    """

    function: Callable[..., Any]
    of: tuple[str, ...]

    def __init__(self, function: Callable[..., Any], *of: str) -> None:
        if not callable(function):
            raise UsageError(f"Computed takes a function of other arguments, not {function!r}")
        if not of:
            parameters = inspect.signature(function).parameters.values()
            of = tuple(each.name for each in parameters if each.default is each.empty)
        vars(self).update(function=function, of=of)


def as_dtypes(dtype: torch.dtype | Sequence[torch.dtype]) -> tuple[torch.dtype, ...]:
    dtypes = tuple(dtype) if isinstance(dtype, Sequence) and not isinstance(dtype, str) else (dtype,)
    if not all(isinstance(item, torch.dtype) for item in dtypes):
        raise UsageError(f"expected torch dtypes, not {dtype!r}")
    return dtypes


@dataclass(frozen=True, init=False)
class Tensor:
    """A strided tensor argument. In each list of choices the first is the simplest, which failures shrink toward."""

    dims: tuple[Formula, ...]
    dtype: Sequence[torch.dtype] = ()  # its own dtypes; without any it takes the spec's
    mixed: bool = False  # it may take another of the spec's dtypes than the other tensors
    layouts: Sequence[str] = LAYOUTS
    order: Sequence[int] = ()  # of the simplest layout: its last dimensions, from outermost in memory to innermost
    values: Sequence[str] = KINDS
    low: float | Dim | Computed | None = None
    high: float | Dim | Computed | None = None  # inclusive
    sentinel: int | None = None  # a value outside those bounds that some integers take, such as -1 for padding
    pattern: str | Callable[..., torch.Tensor] | None = None  # a name, or (values, sizes, generator) -> values
    broadcast: Sequence[int] = ()  # dimensions that may be 1 here while their size is not
    optional: bool = False  # it may be None
    absent: bool = False  # it is None in the simplest call too
    mutated: bool = False  # the op is meant to write to it
    grad: bool = True  # the op is meant to be differentiable in it, if at all
    convert: Callable[[torch.Tensor], Any] | None = None  # applied for the op, and not for the reference
    view: torch.dtype | None = None  # the op and the reference get its bytes as this, such as packed float4
    device: str | None = None  # where it stays, whatever the device of the run

    def __init__(self, *dims: Dim, **options: Any) -> None:
        require_known(f"{type(self).__name__} option", options, list(self.__dataclass_fields__)[1:])
        vars(self).update(options, dims=tuple(map(Formula.of, dims)))
        if outside := [dim for dim in self.broadcast if not -len(dims) <= dim < len(dims)]:
            raise UsageError(f"broadcast names dimension {outside[0]} of a tensor that has {len(dims)}")
        vars(self).update(
            dtype=as_dtypes(self.dtype),
            layouts=require_known("layout", self.layouts, LAYOUTS),
            values=require_known("kind of values", self.values, KINDS),
            broadcast=tuple(dim % len(dims) for dim in self.broadcast),
            order=tuple(self.order),
            optional=self.optional or self.absent,
        )
        if sorted(self.order) != list(range(-len(self.order), 0)):
            raise UsageError(f"order must rearrange the last dimensions, as (-1, -2) does, not {self.order}")
        if not self.layouts or not self.values:
            raise UsageError("a tensor needs at least one layout and one kind of values")
        if isinstance(self.pattern, str):
            require_known("pattern", self.pattern, PATTERNS)
            if len(dims) < (least := 2 if self.pattern in MATRIX_PATTERNS else 1):
                raise UsageError(f"the pattern {self.pattern!r} needs a tensor of at least {least} dimensions")
        for bound in ("low", "high"):
            kinds = int | float | Size | Formula | Computed | None
            require_type(bound, getattr(self, bound), kinds, "a number, a size or a Computed")
        if isinstance(self.low, int | float) and isinstance(self.high, int | float) and self.low > self.high:
            raise UsageError(f"low is {self.low}, which is above high, {self.high}")

    def but(self, *dims: Dim, **options: Any) -> Self:
        """A copy with other dimensions or options."""
        own = {name: value for name, value in vars(self).items() if name != "dims"}
        return type(self)(*(dims or self.dims), **own | options)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        bounds = (Formula.of(bound) for bound in (self.low, self.high) if isinstance(bound, Size | Formula))
        return (*self.dims, *bounds)

    @property
    def usable_layouts(self) -> tuple[str, ...]:
        """Stride 0 repeats values, which breaks a pattern and makes writing ambiguous."""
        repeats = not self.mutated and self.pattern in (None, "two_four")
        return tuple(name for name in self.layouts if repeats or name != "expanded") or ("contiguous",)

    def present_dims(self, sizes: Sizes) -> list[int]:
        return [index for index, dim in enumerate(self.dims) if dim.value(sizes) is not None]

    def shape(self, sizes: Sizes, broadcast: Sequence[int] = ()) -> tuple[int, ...]:
        values = (dim.value(sizes) for dim in self.dims)
        return tuple(1 if i in broadcast else max(size, 0) for i, size in enumerate(values) if size is not None)

    def has_too_few_values(self, sizes: Sizes) -> bool:
        """Whether its bounds leave none, as for an index into an empty table, or too few to be unique."""
        fill, needed = self.fill(sizes, "normal", 0), 1
        if self.pattern in UNIQUE_PATTERNS:
            needed = math.prod(self.shape(sizes)[0 if self.pattern == "all_unique" else -1 :])
        return fill.low is not None and fill.high is not None and fill.high - fill.low < needed - 1

    def fill(self, sizes: Sizes, kind: str, seed: int) -> Fill:
        low, high = _bound(self.low, sizes), _bound(self.high, sizes)
        pattern = self.pattern if isinstance(self.pattern, str) else None
        return Fill(kind if kind in self.values else self.values[0], seed, low, high, pattern, self.sentinel)


def _bound(bound: float | Dim | Computed | None, sizes: Sizes) -> float | None:
    if isinstance(bound, Computed):
        return None  # `Spec.settled` applies it, once the other arguments are drawn
    return Formula.of(bound).value(sizes) if isinstance(bound, Size | Formula) else bound


@dataclass(frozen=True, init=False)
class SparseTensor(Tensor):
    """One of torch's sparse tensors. `layouts` applies to its values, and to the indices of COO."""

    formats: Sequence[str] = ("coo",)
    dense_dims: int = 0
    blocksizes: Sequence[tuple[int, int]] = ((1, 1), (2, 2), (1, 2), (2, 1), (2, 3), (4, 2))
    index_dtypes: Sequence[torch.dtype] = (torch.int64, torch.int32)  # of the compressed formats
    coalesced: bool = False  # COO inputs are always coalesced

    def __init__(self, *dims: Dim, **options: Any) -> None:
        super().__init__(*dims, **options)
        vars(self).update(
            formats=require_known("sparse format", self.formats, FORMATS),
            blocksizes=tuple(map(tuple, self.blocksizes)),
            index_dtypes=as_dtypes(self.index_dtypes),
        )
        if self.pattern or self.broadcast:
            raise UsageError("a SparseTensor takes neither `pattern` nor `broadcast`")
        if {*self.formats} != {"coo"} and len(dims) - self.dense_dims < 2:
            raise UsageError("a compressed sparse format needs at least two sparse dimensions")


@dataclass(frozen=True, init=False)
class OneOf:
    """A scalar argument that takes each of some values. The first is the simplest."""

    choices: tuple[Input, ...]

    def __init__(self, *choices: Input) -> None:
        if not choices:
            raise UsageError("OneOf needs at least one value")
        for choice in choices:
            if not is_scalar(choice):
                raise UsageError(f"OneOf takes numbers, strings, dtypes, None and tuples of them, not {choice!r}")
        vars(self).update(choices=choices)


def fixed_values(values: torch.Tensor, drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    """With `functools.partial`, a `pattern` for a tensor whose layout varies and whose values do not."""
    return values.to(drawn.dtype)


def is_scalar(value: object) -> bool:
    """Whether a saved case can hold this value."""
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(is_scalar, value))
    return type(value) in (type(None), bool, int, float, str, torch.dtype)


def with_sizes(value: Any, sizes: Mapping[str, Size]) -> Any:
    """A parameter with some of its sizes replaced by others of the same name. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        low, high = with_sizes(value.low, sizes), with_sizes(value.high, sizes)
        return value.but(*(with_sizes(dim, sizes) for dim in value.dims), low=low, high=high)
    if isinstance(value, Size | Formula):
        return Formula.of(value).with_sizes(sizes)
    return value


Param = Tensor | OneOf | Formula
