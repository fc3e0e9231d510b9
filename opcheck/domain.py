"""The words in which a spec says what its arguments may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch

from opcheck.case import FORMATS, KINDS, LAYOUTS, PATTERNS, Fill, Input
from opcheck.case.call import Sizes
from opcheck.case.values import MATRIX_PATTERNS
from opcheck.errors import UsageError, require_known, require_type


class _Arithmetic:
    def __mul__(self, other: int | Size | Formula) -> Formula:
        left, right = Formula.of(self), Formula.of(other)
        if not right.factors:
            return Formula(left.factors, left.scale * right.constant, left.constant * right.constant)
        if left.constant or right.constant:
            raise UsageError("multiply sizes first and add the constant last, as in 2 * m * n + 1")
        return Formula(left.factors + right.factors, left.scale * right.scale)

    def __add__(self, constant: int) -> Formula:
        if not isinstance(constant, int):
            raise UsageError(f"only a whole number can be added to a size, not {constant!r}")
        formula = Formula.of(self)
        return Formula(formula.factors, formula.scale, formula.constant + constant)

    def __sub__(self, constant: int) -> Formula:
        return self + -constant

    __rmul__, __radd__ = __mul__, __add__


@dataclass(frozen=True)
class Size(_Arithmetic):
    """A named size. Every argument that uses it gets the same value, as a dimension or as a plain integer."""

    name: str
    _: KW_ONLY
    example: int | None = None  # the value in the simplest call; an optional size without one is absent there
    min: int = 0
    max: int | None = None
    multiple_of: int = 1
    choices: Sequence[int] = ()  # the only values, where given
    optional: bool = False  # the dimension may be absent

    def __post_init__(self) -> None:
        object.__setattr__(self, "choices", tuple(self.choices))
        if self.multiple_of < 1 or self.min < 0:
            raise UsageError(f"size {self.name!r} needs multiple_of >= 1 and min >= 0")
        if not self.allows(self.nearest(self.min)):
            raise UsageError(f"size {self.name!r} allows no value: {self}")
        if self.example is not None and not self.allows(self.example):
            raise UsageError(f"size {self.name!r} does not allow its own example, {self.example}")

    def allows(self, value: int | None) -> bool:
        if value is None:
            return self.optional
        within = self.min <= value and (self.max is None or value <= self.max)
        return within and value % self.multiple_of == 0 and (not self.choices or value in self.choices)

    def nearest(self, value: int) -> int:
        """The allowed value at or just above `value`, or the largest."""
        if self.choices:
            return min((choice for choice in self.choices if choice >= value), default=max(self.choices))
        value = -(-max(value, self.min) // self.multiple_of) * self.multiple_of
        return value if self.max is None else min(value, self.max // self.multiple_of * self.multiple_of)

    @property
    def plain(self) -> int | None:
        return self.example if self.example is not None or self.optional else self.nearest(8)


@dataclass(frozen=True)
class Formula(_Arithmetic):
    """scale * the product of factors + constant"""

    factors: tuple[Size, ...] = ()
    scale: int = 1
    constant: int = 0

    @classmethod
    def of(cls, dim: object) -> Formula:
        if isinstance(dim, Formula):
            return dim
        if isinstance(dim, Size):
            return cls((dim,))
        if isinstance(dim, int):
            return cls((), 0, dim)
        raise UsageError(f"a dimension is a whole number, a Size or a product of them, not {dim!r}")

    def value(self, sizes: Sizes) -> int | None:
        values = [sizes[size.name] for size in self.factors]
        present = [value for value in values if value is not None]
        return None if values and not present else self.scale * math.prod(present) + self.constant


Dim = int | Size | Formula


def batch(rank: int = 2, name: str = "batch", **limits: Any) -> tuple[Size, ...]:
    """Up to `rank` batch dimensions, as in `Tensor(*batch(), k)`. Keywords are those of `Size`."""
    return tuple(Size(f"{name}{index}", optional=True, **limits) for index in range(rank))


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
    values: Sequence[str] = KINDS
    low: float | Dim | None = None
    high: float | Dim | None = None  # inclusive
    pattern: str | Callable[..., torch.Tensor] | None = None  # a name, or (values, sizes, generator) -> values
    broadcast: Sequence[int] = ()  # dimensions that may be 1 here while their size is not
    optional: bool = False  # it may be None
    mutated: bool = False  # the op is meant to write to it
    grad: bool = True  # the op is meant to be differentiable in it, if at all
    convert: Callable[[torch.Tensor], Any] | None = None  # applied for the op, and not for the reference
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
        )
        if not self.layouts or not self.values:
            raise UsageError("a tensor needs at least one layout and one kind of values")
        if isinstance(self.pattern, str):
            require_known("pattern", self.pattern, PATTERNS)
            if len(dims) < (least := 2 if self.pattern in MATRIX_PATTERNS else 1):
                raise UsageError(f"the pattern {self.pattern!r} needs a tensor of at least {least} dimensions")
        for bound in ("low", "high"):
            require_type(bound, getattr(self, bound), int | float | Size | Formula | None, "a number or a size")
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
        fill, needed = self.fill(sizes, "normal", 0), self.shape(sizes)[-1] if self.pattern == "unique" else 1
        return fill.low is not None and fill.high is not None and fill.high - fill.low < needed - 1

    def fill(self, sizes: Sizes, kind: str, seed: int) -> Fill:
        low, high = (
            Formula.of(bound).value(sizes) if isinstance(bound, Size | Formula) else bound
            for bound in (self.low, self.high)
        )
        pattern = self.pattern if isinstance(self.pattern, str) else None
        return Fill(kind if kind in self.values else self.values[0], seed, low, high, pattern)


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
        formula = Formula.of(value)
        return replace(formula, factors=tuple(sizes.get(size.name, size) for size in formula.factors))
    return value


Param = Tensor | OneOf | Formula
