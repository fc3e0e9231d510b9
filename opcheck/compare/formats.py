"""Recognising an op that computes in a coarser format than its dtypes show, such as TF32 or int8."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from opcheck.compare.noise import eps, finite
from opcheck.compare.oracle import Comparison
from opcheck.compare.trends import trends
from opcheck.support.tensors import widen

TF32 = torch.float16  # it has the same 10 bits of mantissa
FORMATS = (TF32, torch.bfloat16, torch.int8, torch.float8_e4m3fn)  # from the finest
RUNS = 8
# Errors in units of the simulated ones. An op that only rounds comes to 1 at most, give or take a few runs' luck.
BEYOND_ROUNDING = 1.5
TOO_SMALL_FOR_THE_FORMAT = 0.03
ALIKE = 0.7  # as a cosine; weights that the op holds and rounds make up to half of its errors repeat


@dataclass(frozen=True)
class Coarser:
    operands: torch.dtype | None  # for `Tolerance`; None if the errors are no larger in all than its own dtype's
    error: float  # relative, as a root mean square
    in_a_product: bool


def coarser_formats(comparison: Comparison, nearby: Callable[[], Comparison]) -> list[Coarser]:
    """The formats that explain a result's errors, the finest first, if those are noise and beyond its dtypes'.

    `nearby` is the same comparison on inputs that are a little different.
    """
    if comparison.got.is_floating_point() and _level(comparison.errors / comparison.least_scale) < BEYOND_ROUNDING:
        return []  # that took one run of the reference, and the rest takes dozens
    errors = _scaled_errors(comparison)
    if _level(errors) < BEYOND_ROUNDING:
        return []
    # A wrong formula errs alike on nearby inputs, and rounding does not.
    if torch.cosine_similarity(errors, _scaled_errors(nearby()), dim=0) > ALIKE:
        return []
    error = float(comparison.errors.norm() / finite(widen(comparison.expected)).norm())
    if eps(TF32) / 2 <= comparison.trusted.unit and error <= 2 * comparison.trusted.unit:
        return [Coarser(None, error, comparison.trusted.steps.has_product)]
    formats = []
    for operands in FORMATS:
        level = _level(_scaled_errors(comparison.with_tolerance(replace(comparison.tolerance, operands=operands))))
        if TOO_SMALL_FOR_THE_FORMAT <= level < BEYOND_ROUNDING:
            formats.append(Coarser(operands, error, comparison.trusted.steps.has_product))
    return formats


def _scaled_errors(comparison: Comparison) -> torch.Tensor:
    """Each error over its scale, in one row. A wrong factor is no noise, and is taken out."""
    simulated = comparison.trusted.errors(comparison.name, RUNS) if comparison.got.is_floating_point() else []
    if simulated:
        errors, scale = comparison.errors, comparison.scale(simulated)
        for trend in trends(finite(widen(comparison.expected)), scale):
            if trend.is_slope:
                return ((errors - trend.size(errors) * trend.pattern) / scale).flatten()
    return torch.zeros(comparison.got.numel(), dtype=torch.float64)


def _level(errors: torch.Tensor) -> float:
    return float(errors.square().sum() / max(errors.numel(), 1)) ** 0.5
