"""Rounding in the arithmetic that a reference does in Python, on a number that it has read from a tensor."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any


def _rounding(operation: Callable[[float, Any], Any]) -> Callable[[RoundedNumber, Any], Any]:
    def operate(self: RoundedNumber, other: Any) -> Any:
        result = operation(self, other)
        if not isinstance(result, float):  # the other operand is a tensor, or the power is complex
            return result
        # As with tensors, the error is a function of the value. A whole number may be a count, and stays exact.
        noise = 0 if result.is_integer() else random.Random(f"{self.key} {result}").uniform(-1, 1)
        return RoundedNumber(result * (1 + noise * self.error), self.error, self.key)

    return operate


class RoundedNumber(float):
    """Each result that is computed from it is off by up to `error`, as in a kernel, which has no doubles."""

    error: float
    key: int

    def __new__(cls, value: float, error: float = 0, key: int = 0) -> RoundedNumber:
        number = super().__new__(cls, value)
        number.error, number.key = error, key
        return number

    __add__, __radd__ = _rounding(float.__add__), _rounding(float.__radd__)
    __sub__, __rsub__ = _rounding(float.__sub__), _rounding(float.__rsub__)
    __mul__, __rmul__ = _rounding(float.__mul__), _rounding(float.__rmul__)
    __truediv__, __rtruediv__ = _rounding(float.__truediv__), _rounding(float.__rtruediv__)
    __pow__, __rpow__ = _rounding(float.__pow__), _rounding(float.__rpow__)  # type: ignore[assignment]
