"""Judging all elements together. A wrong scale or bias shows in their average long before it does in any one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opcheck.support.text import percent

FEWEST_ELEMENTS = 32  # with fewer, the scatter about a trend is too uncertain to go by
DEVIATIONS = 7  # docs/reference/tolerance.md has the chance of a false alarm


@dataclass(frozen=True)
class Trend:
    """The errors of a result, fitted by weighted least squares as a multiple of a pattern."""

    weights: torch.Tensor  # the sum of their products with the errors is that multiple
    pattern: torch.Tensor
    is_slope: bool  # the pattern is the right result itself, and not a constant

    def size(self, errors: torch.Tensor) -> float:
        return float((self.weights * errors).sum())

    def limit(self, errors: torch.Tensor, shared: torch.Tensor, simulated: Sequence[torch.Tensor] = ()) -> float:
        """The largest size that rounding explains. `shared` is an error that all elements may have in one direction.

        The simulated errors show what elements have in common, such as their row's rounded sum. The scatter shows
        what the simulation does not, such as a value that falls on the other side of a threshold.
        """
        scatter = float((self.weights * (errors - self.size(errors) * self.pattern)).norm())
        spread = math.sqrt(sum(self.size(each) ** 2 for each in simulated) / max(len(simulated), 1))
        return math.hypot(float((self.weights.abs() * shared).sum()), DEVIATIONS * max(scatter, spread))

    def describe(self, size: float) -> str:
        if self.is_slope:
            return f"{percent(size)} too {'large' if size > 0 else 'small'} throughout"
        return f"{abs(size):.2g} too {'high' if size > 0 else 'low'} throughout"


def trends(expected: torch.Tensor, scale: torch.Tensor) -> list[Trend]:
    """The slope and the mean. `scale` is each element's scale of error, and is infinite for those to leave out."""
    if scale.isfinite().sum() < FEWEST_ELEMENTS:
        return []
    certainty = (scale.min() / scale).square()
    found = []
    for pattern in (expected, torch.ones_like(expected)):
        if total := (certainty * pattern.square()).sum():
            found.append(Trend(certainty * pattern / total, pattern, is_slope=pattern is expected))
    return found
