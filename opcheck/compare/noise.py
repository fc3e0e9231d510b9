"""How large one rounding is in each dtype, and noise that stands for it."""

from __future__ import annotations

import functools
import random

import torch

from opcheck.model.spec import Tolerance
from opcheck.support.tensors import inexact

# Where a formula has one step, float32 code often has many, some of them approximate, as a GPU's exp and division are.
ROUNDINGS_IN_A_WIDE_STEP = 16


def eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def is_half(dtype: torch.dtype) -> bool:
    return inexact(dtype) and eps(torch.float32) < eps(dtype) < 0.1


def unit_of(dtype: torch.dtype, tolerance: Tolerance) -> float:
    """The largest relative error of one step on values that came from a tensor of this dtype.

    No op does its arithmetic in an 8-bit dtype or, unless it says so, in float64.
    """
    accumulator = tolerance.accumulator
    least = eps(accumulator) / 2 * (1 if is_half(accumulator) else ROUNDINGS_IN_A_WIDE_STEP)
    return max(least, eps(dtype) / 2) if is_half(dtype) else least


def noise(values: torch.Tensor, key: int) -> torch.Tensor:
    """Numbers between -1 and 1, for float64 values. They are a hash of each value, since rounding is a function of it.

    So equal values stay equal, and a sum of equal terms is off throughout, as it is in a real kernel.
    """
    bits = values.view(torch.int64)
    # A half-precision value has only high bits, which a product alone would not mix.
    return (bits >> 32).bitwise_xor_(bits).mul_(_odd_number(key)).double().mul_(2.0**-63)


@functools.lru_cache(maxsize=4096)
def _odd_number(key: int) -> int:
    return random.Random(key).getrandbits(63) | 1


def disturbed(
    values: torch.Tensor, unit: float, key: int, coarse: torch.dtype | None = None, by: float = 1
) -> torch.Tensor:
    """Wide values, each off by `by` roundings of size `unit`, or of the `coarse` format if that is given."""
    if values.is_complex():
        parts = disturbed(torch.view_as_real(values.resolve_conj()), unit, key, coarse, by)
        return torch.view_as_complex(parts.contiguous())
    if coarse is None or not values.numel():
        return values * noise(values, key).mul_(unit * by).add_(1)
    magnitudes = finite(values).abs()
    return values + noise(values, key) * by * torch.maximum(magnitudes * unit, _rounding_in(coarse, magnitudes))


def _rounding_in(dtype: torch.dtype, magnitudes: torch.Tensor) -> torch.Tensor:
    """An 8-bit format is taken to have one scale for the whole tensor, which is the coarsest way to use it."""
    if not dtype.is_floating_point:
        return (magnitudes != 0) * magnitudes.max() / torch.iinfo(dtype).max / 2
    if dtype.itemsize > 1:
        return magnitudes * eps(dtype)  # tensor cores truncate, which doubles the error
    smallest_normal = magnitudes.max() / torch.finfo(dtype).max * torch.finfo(dtype).smallest_normal
    return (magnitudes != 0) * torch.maximum(magnitudes, smallest_normal) * eps(dtype) / 2


def finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def largest(values: torch.Tensor) -> float:
    """The largest finite magnitude. Only float8, which has no arithmetic, needs a wider copy for that."""
    return float(finite((values if values.itemsize > 1 else values.float()).abs()).max())
