"""How far from the examples an input lies. Importing this does not import torch."""

from __future__ import annotations

from enum import StrEnum


class Scope(StrEnum):
    """The nearest comes first."""

    EXAMPLE = "example"  # the examples themselves
    VALUES = "values"  # their shapes, with other finite values
    BEYOND = "beyond"  # other sizes, layouts, dtypes, arguments and modes, up to a model's sizes
    EXTREME = "extreme"  # NaN, infinities, values near overflow, empty tensors, over 65,535 rows, offsets past 2^31

    @property
    def meaning(self) -> str:
        return {
            Scope.EXAMPLE: "your example shows it too",
            Scope.VALUES: "it needs other values than your example's",
            Scope.BEYOND: "it needs another size, layout, argument or way of calling than your example",
            Scope.EXTREME: "it needs an input that is empty, huge or not finite",
        }[self]

    @property
    def distance(self) -> int:
        return [*Scope].index(self)

    def includes(self, other: Scope) -> bool:
        return other.distance <= self.distance


MOST_ROWS = 2**16 - 1  # that are not extreme; the second and third axes of a CUDA grid end here
