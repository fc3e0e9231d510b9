"""The elements of a result for which no value can be demanded, because of an overflow, a NaN or an infinity."""

from __future__ import annotations

import cmath
import functools
import math

import torch

from opcheck.case.dense import Transform
from opcheck.compare.trusted import Trusted
from opcheck.support.tensors import differs, inexact, widen


def undecided(trusted: Trusted, name: str, got: torch.Tensor) -> torch.Tensor:
    exact, native = widen(trusted.exact[name]), widen(trusted.native[name])
    if trusted.gradients and trusted.losses.overwrites_a_place:
        return torch.ones(exact.shape, dtype=torch.bool)
    operands = trusted.tolerance.operands
    has_8_bit_operands = operands is not None and operands.itemsize == 1
    if inexact(got) and not has_8_bit_operands and all(map(is_finite, (exact, native, *trusted.inputs))):
        return torch.zeros(exact.shape, dtype=torch.bool)
    # Where the function's two precisions disagree about an integer or an overflow, neither can be demanded.
    is_open = differs(native, exact) & ~(native.isfinite() & exact.isfinite() & inexact(got))
    from_nan = _depends_on(trusted, torch.isnan, name)
    if inexact(got):
        # A NaN or an infinity is demanded only where one among the inputs or the constants is its cause. Otherwise
        # it is the reference's own overflow, or its product of a zero and an infinity.
        caused = exact.isnan() & from_nan | exact.isinf() & _depends_on(trusted, torch.isinf, name)
        if (exact.isinf() & ~caused).any() and trusted.means_its_infinities:
            caused |= exact.isinf()
        is_open |= ~exact.isfinite() & ~caused
    if trusted.tolerance.nan_may_spread and exact.dim() and (own_nans := exact.isnan() & ~from_nan).any():
        # The reference has met inf - inf or the like, so what it makes of the rest of that row is chance too.
        is_open |= (own_nans & _depends_on(trusted, _is_plus_infinity, name)).any(-1, keepdim=True)
    if trusted.tolerance.nan_may_spread and (swallowed := from_nan & ~exact.isnan()).any():
        if inexact(got) or not trusted.losses.looks_for_nans:  # as for a flag that says whether there are any
            is_open |= swallowed & ~_is_no_index(trusted, name, got)
    if not inexact(got) and not all(map(is_finite, trusted.inputs)) and trusted.losses.has_cast_a_nan:
        is_open |= ~_is_no_index(trusted, name, got)
    if operands and has_8_bit_operands:
        is_open |= not all(_has_a_scale(values, operands) for values in trusted.inputs)
    return is_open


def is_finite(values: torch.Tensor) -> bool:
    """By their sum, which is quicker to test than each. If that overflows, they only take the longer way."""
    return not inexact(values) or cmath.isfinite(widen(values).sum().item())


def _is_plus_infinity(values: torch.Tensor) -> torch.Tensor:
    return values.real.isposinf()


def _has_a_scale(values: torch.Tensor, operands: torch.dtype) -> bool:
    """Whether one scale fits a tensor into an 8-bit format. Beside an outlier, int8 makes zeros of all the rest."""
    magnitudes = widen(values).abs()
    if not magnitudes.isfinite().all():
        return False
    if operands.is_floating_point or not inexact(values) or not magnitudes.any():
        return True
    return bool(magnitudes[magnitudes > 0].median() * torch.iinfo(operands).max >= magnitudes.max())


def is_poisoned(trusted: Trusted) -> bool:
    """Whether a NaN or an infinity among the inputs has reached the result, and so may spread within the op.

    A tiled kernel multiplies it by zeros that a formula never meets. A mask's -inf that stays one is no poison.
    """
    has_reached = not all(map(is_finite, trusted.inputs)) and not all(map(is_finite, trusted.native.values()))
    return has_reached and _growth_of_masks(trusted) > 0


def own_masks(trusted: Trusted, name: str) -> torch.Tensor:
    """The elements that the function sets to -inf, whatever stands for the -inf among its inputs."""
    if _growth_of_masks(trusted) < math.inf:
        low, high = (trusted.changed(functools.partial(_replaced, torch.isinf, value)) for value in (-7.0, 9.0))
        if low and high:
            return widen(low[name]).real.isneginf() & widen(high[name]).real.isneginf()
    return torch.tensor(False)


def absorbs_masks(trusted: Trusted) -> bool:
    """Whether the function gives -inf a meaning, as logaddexp does. One that is left in its result is then meant."""
    return _growth_of_masks(trusted) < 0


def _growth_of_masks(trusted: Trusted) -> float:
    """By how much the share of -inf is larger in the results than in the inputs. Infinite beside +inf or NaN."""
    inputs, outputs = ([widen(t) for t in some if inexact(t)] for some in (trusted.inputs, trusted.native.values()))
    if not all((t.isfinite() | t.real.isneginf()).all() for t in (*inputs, *outputs)):
        return math.inf
    before, after = (
        max((float(t.real.isneginf().double().mean().nan_to_num()) for t in some), default=0.0)
        for some in (inputs, outputs)
    )
    return after - before


def _depends_on(trusted: Trusted, is_special: Transform, name: str) -> torch.Tensor:
    """The elements that change with the inputs' NaNs, or infinities, when finite numbers take their place."""
    if any(bool(is_special(widen(values)).any()) for values in trusted.inputs):
        low, high = (trusted.changed(functools.partial(_replaced, is_special, value)) for value in (-7.0, 9.0))
        if low and high:
            ends = widen(low[name]), widen(high[name])
            return ends[0].isfinite() & ends[1].isfinite() & (ends[0] != ends[1])
    return torch.zeros(trusted.native[name].shape, dtype=torch.bool)


def _is_no_index(trusted: Trusted, name: str, got: torch.Tensor) -> torch.Tensor:
    """Which element a NaN makes an op select is open. One past the end of its dimension is wrong all the same."""
    never = torch.zeros(got.shape, dtype=torch.bool)
    if got.dtype not in (torch.int32, torch.int64) or not got.numel() or trusted.exact[name].min() < 0:
        return never
    # A count or a place to insert at does reach the size, as the function shows on large numbers.
    ends = (trusted.changed(functools.partial(_replaced, torch.isnan, value)) for value in (-6e4, 6e4))
    largest = max(int(results[name].max()) for results in (trusted.exact, *filter(None, ends)))
    sizes = [size for t in trusted.inputs for size in t.shape[-1:] if size > largest]
    return got >= max(sizes) if sizes and largest else never


def _replaced(is_special: Transform, value: float, values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(is_special(values), value)
