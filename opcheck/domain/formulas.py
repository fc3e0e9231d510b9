"""Named sizes, and the arithmetic with which a spec relates them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from opcheck.case.call import Sizes
from opcheck.errors import UsageError


class _Arithmetic:
    def __mul__(self, other: Dim) -> Formula:
        left, right = Formula.of(self), Formula.of(other)
        if not right.factors:
            return Formula(left.factors, left.scale * right.constant, left.constant * right.constant)
        if left.constant or right.constant:
            return _formula("*", left, right)
        return Formula(left.factors + right.factors, left.scale * right.scale)

    def __add__(self, other: Dim) -> Formula:
        left, right = Formula.of(self), Formula.of(other)
        if right.factors:
            return _formula("+", left, right)
        return replace(left, constant=left.constant + right.constant)

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Dim) -> Formula:
        return self + -other

    def __rsub__(self, other: int) -> Formula:
        return -self + other

    def __floordiv__(self, other: Dim) -> Formula:
        return _formula("//", self, other)

    def __rfloordiv__(self, other: int) -> Formula:
        return _formula("//", other, self)

    def __truediv__(self, other: Dim) -> Formula:
        raise UsageError("a size is a whole number; divide it with // or opcheck.ceil_div")

    __rmul__, __radd__ = __mul__, __add__


@dataclass(frozen=True)
class Size(_Arithmetic):
    """A named size. Every argument that uses it gets the same value, as a dimension or as a plain integer."""

    name: str
    _: KW_ONLY
    example: int | None = None  # the value in the simplest call; an optional size without one is absent there
    min: Dim = 0  # a number, or a formula of other sizes
    max: Dim | None = None
    multiple_of: int = 1
    choices: Sequence[int] = ()  # the only values, where given
    optional: bool = False  # the dimension may be absent
    reach: int | None = None  # how far the `scale` check may go, where `max` is only there to keep the draws cheap

    def __post_init__(self) -> None:
        object.__setattr__(self, "choices", tuple(self.choices))
        if self.multiple_of < 1 or self.least < 0:
            raise UsageError(f"size {self.name!r} needs multiple_of >= 1 and min >= 0")
        if not self.allows(self.nearest(self.least)):
            raise UsageError(f"size {self.name!r} allows no value: {self}")
        if self.example is not None and not self.allows(self.example):
            raise UsageError(f"size {self.name!r} does not allow its own example, {self.example}")

    @property
    def least(self) -> int:
        """Whatever the other sizes are."""
        return 0 if isinstance(self.min, Size | Formula) else self.min

    @property
    def most(self) -> int | None:
        return None if isinstance(self.max, Size | Formula) else self.max

    @property
    def at_scale(self) -> Size:
        """Without a cap that is only there to keep the draws cheap."""
        return replace(self, max=max(self.reach, self.most or 0)) if self.reach else self

    @property
    def bounds(self) -> list[Formula]:
        """Those that depend on other sizes."""
        return [Formula.of(bound) for bound in (self.min, self.max) if isinstance(bound, Size | Formula)]

    def allows(self, value: int | None) -> bool:
        if value is None:
            return self.optional
        within = self.least <= value and (self.most is None or value <= self.most)
        return within and value % self.multiple_of == 0 and (not self.choices or value in self.choices)

    def nearest(self, value: int) -> int:
        """The allowed value at or just above `value`, or the largest."""
        if self.choices:
            return min((choice for choice in self.choices if choice >= value), default=max(self.choices))
        value = -(-max(value, self.least) // self.multiple_of) * self.multiple_of
        return value if self.most is None else min(value, self.most // self.multiple_of * self.multiple_of)

    def within_bounds(self, sizes: Sizes) -> int | None:
        """Its value in `sizes`, moved as little as the other sizes require. It stays where no value would do."""
        value = sizes[self.name]
        if value is None or not self.bounds:
            return value
        low, high = self._range(sizes)
        candidates = self.choices or (self.nearest(max(value, low)), high // self.multiple_of * self.multiple_of)
        fitting = [each for each in candidates if low <= each <= high and self.allows(each)]
        return min(fitting, key=lambda each: abs(each - value), default=value)

    def is_within_bounds(self, sizes: Sizes) -> bool:
        low, high = self._range(sizes)
        return sizes[self.name] is None or low <= (sizes[self.name] or 0) <= high

    def _range(self, sizes: Sizes) -> tuple[int, int]:
        high = None if self.max is None else Formula.of(self.max).value(sizes)
        return Formula.of(self.min).value(sizes) or 0, 2**63 if high is None else high

    @property
    def plain(self) -> int | None:
        return self.example if self.example is not None or self.optional else self.nearest(8)


@dataclass(frozen=True)
class Operation:
    """A factor that is more than one size, such as `n // 8` or `m + n`."""

    symbol: str
    left: Formula
    right: Formula

    def value(self, sizes: Sizes) -> int | None:
        left, right = self.left.value(sizes), self.right.value(sizes)
        if left is None or right is None:
            return None
        return _OPERATIONS[self.symbol](left, right)


# A divisor may be drawn as 0. There is then nothing to count, as with groups of no elements.
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda left, right: left // right if right else 0,
    "ceil_div": lambda left, right: -(-left // right) if right else 0,
}


@dataclass(frozen=True)
class Formula(_Arithmetic):
    """scale * the product of factors + constant"""

    factors: tuple[Size | Operation, ...] = ()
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
        raise UsageError(f"a dimension is a whole number, a Size or a formula of them, not {dim!r}")

    @property
    def sizes(self) -> list[Size]:
        found: list[Size] = []
        for factor in self.factors:
            found += [factor] if isinstance(factor, Size) else factor.left.sizes + factor.right.sizes
        return found

    def value(self, sizes: Sizes) -> int | None:
        values = [sizes[factor.name] if isinstance(factor, Size) else factor.value(sizes) for factor in self.factors]
        present = [value for value in values if value is not None]
        return None if values and not present else self.scale * math.prod(present) + self.constant

    def with_sizes(self, sizes: Mapping[str, Size]) -> Formula:
        """With some of its sizes replaced by others of the same name."""

        def replaced(factor: Size | Operation) -> Size | Operation:
            if isinstance(factor, Size):
                return sizes.get(factor.name, factor)
            return Operation(factor.symbol, factor.left.with_sizes(sizes), factor.right.with_sizes(sizes))

        return replace(self, factors=tuple(map(replaced, self.factors)))


Dim = int | Size | Formula


def ceil_div(dividend: Dim, divisor: Dim) -> Formula:
    """How many groups of `divisor` it takes to hold `dividend`. The last group may be short."""
    return _formula("ceil_div", dividend, divisor)


def _formula(symbol: str, left: object, right: object) -> Formula:
    if right == 0 and symbol in ("//", "ceil_div"):
        raise UsageError("a size cannot be divided by 0")
    return Formula((Operation(symbol, Formula.of(left), Formula.of(right)),))


def sizes_in(formula: Formula) -> Iterator[Size]:
    """Each size of a formula, after those that bound it."""
    for size in formula.sizes:
        for bound in size.bounds:
            yield from sizes_in(bound)
        yield size


def batch(rank: int = 2, name: str = "batch", **limits: Any) -> tuple[Size, ...]:
    """Up to `rank` batch dimensions, as in `Tensor(*batch(), k)`. Keywords are those of `Size`."""
    return tuple(Size(f"{name}{index}", optional=True, **limits) for index in range(rank))
