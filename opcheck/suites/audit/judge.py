"""The tolerance rule, for results too large for it. One pass finds the worst element, and the rule judges around it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.case import Dense
from opcheck.case.dense import Transform
from opcheck.compare import Oracle, Results, Steps, Trusted
from opcheck.compare.formats import TF32
from opcheck.compare.noise import eps, finite
from opcheck.compat import tree_map_only
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import SkipKind, Wrong
from opcheck.model.outcome import Drift, Mismatch
from opcheck.model.spec import Tolerance
from opcheck.suites.audit.formats.base import PIECE, first_piece_with, pieces_of
from opcheck.support.tensors import differs, inexact, tensors_in, widen

Reference = Callable[[list[Any]], Results]

WINDOW = 4096  # elements that the rule judges
CLOSE = 2**-14  # a relative error in float32 that needs no judging; it is a little less than KernelBench allows
GROSS = 200  # times that; no rounding is needed to explain why it is wrong
LOOSEST = 2**-8  # a relative error in float32 that no order of a sum excuses
WORTH_SLICING = 2**16  # elements of an input
MOST_MAGNIFIED = 2**12
TOLERANCE = Tolerance(nan_may_spread=True, either_rounding=True)


@dataclass(frozen=True)
class WrongElement:
    """The evidence of a wrong result. A script compares just this one."""

    name: str
    position: int  # in the flattened result
    bound: float
    excess: float  # how many times its bound the worst element there is off


def worst_element(got: torch.Tensor, expected: torch.Tensor) -> tuple[int, float]:
    """Its position, and its error as a multiple of what is close. One that the reference overflows on has none."""
    pieces = pieces_of(got, expected)
    if inexact(got) and got.itemsize == 1:  # float8 has no arithmetic
        pieces = [(ours.half(), theirs.half()) for ours, theirs in pieces]
    typical = sum(finite(piece.abs().float()).sum() for _, piece in pieces) / max(expected.numel(), 1)
    share = max(CLOSE, 2 * eps(got.dtype)) if inexact(got) else 0

    def excess(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        if not inexact(ours):
            return torch.where(ours == theirs, 0, math.inf)
        errors = (ours - theirs).abs().float() / (share * (theirs.abs() + typical))
        return errors.nan_to_num_(math.inf, math.inf).masked_fill_((ours == theirs) | ~theirs.isfinite(), 0)

    maxima = [excess(*piece).max(0) for piece in pieces if piece[0].numel()]
    if not maxima:
        return 0, 0.0
    index = int(torch.stack([each.values for each in maxima]).argmax())
    return index * PIECE + int(maxima[index].indices), float(maxima[index].values)


def require_right(name: str, got: torch.Tensor, expected: torch.Tensor, run: ReferenceRun, is_ordinary: bool) -> bool:
    """Returns whether it is right only to the precision of TF32. `is_ordinary` is about the inputs' values."""
    # Only the rule can tell the infinity of a mask from that of an overflow.
    if (position := _first_missing_infinity(got, expected)) is not None:
        _judge_around(position, math.inf, name, got, expected, run, is_ordinary)
    position, excess = worst_element(got, expected)
    return excess > 1 and _judge_around(position, excess, name, got, expected, run, is_ordinary)


def _first_missing_infinity(got: torch.Tensor, expected: torch.Tensor) -> int | None:
    def missing(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        return theirs.float().isinf() & (ours.float() != theirs.float())

    if (index := first_piece_with(missing, got, expected)) is None:
        return None
    return index * PIECE + int(missing(*pieces_of(got, expected)[index]).byte().argmax())


def _judge_around(
    position: int,
    excess: float,
    name: str,
    got: torch.Tensor,
    expected: torch.Tensor,
    run: ReferenceRun,
    is_ordinary: bool,
) -> bool:
    part, first = run.of_one_row(name, expected, position)
    start = max(position - WINDOW // 2, first.start)
    window = slice(start, min(start + WINDOW, first.stop))
    ours, theirs = (each.reshape(-1)[window].cpu() for each in (got, expected))
    # The rule has a floor that suits results of about 1. Those of a long softmax would all lie under it.
    factor = _magnification(theirs) if is_ordinary else 1
    trusted = part.trusted(name, slice(window.start - first.start, window.stop - first.start), theirs, factor)
    fault = _fault(trusted, name, ours * factor if inexact(ours) else ours)
    is_far_off = excess > LOOSEST / CLOSE and got.itemsize >= 4 and inexact(got)
    if fault is None and is_ordinary and is_far_off and trusted.errors(name, 1):
        fault = _far_worse_than_the_reference(trusted, name, ours * factor)
    if fault is None:
        return False
    if inexact(got) and excess < GROSS and not trusted.errors(name, 1):
        raise Skip("a small error cannot be judged, since the problem does not run in float64", SkipKind.TOO_LARGE)
    if got.is_cuda and got.dtype == torch.float32 and trusted.steps.has_product:
        if not _fault(replace(trusted, tolerance=replace(TOLERANCE, operands=TF32)), name, ours * factor):
            return True
    raise _in_the_whole(fault, got.shape, start, factor)


def _far_worse_than_the_reference(trusted: Trusted, name: str, got: torch.Tensor) -> Fault | None:
    """The rule allows a million terms what adding them one by one would lose, which hides a left-out 1%."""
    exact = widen(trusted.exact[name])
    bound = 100 * finite(widen(trusted.native[name]) - exact).abs().max() + LOOSEST * finite(exact).abs().max()
    if trusted.steps.has_product or not (differs(got, exact, bound) & exact.isfinite()).any():
        return None
    bounds = torch.where(exact.isfinite(), bound, math.inf)
    return Fault(Wrong.VALUES, "", Mismatch(name, *map(Dense.of, (got, exact, bounds))))


def _fault(trusted: Trusted, name: str, got: torch.Tensor) -> Fault | None:
    try:
        Oracle(trusted).compare(name, got)
    except Fault as fault:
        return fault
    return None


def _magnification(values: torch.Tensor) -> int:
    largest = float(finite(values.abs()).max()) if inexact(values) else 0
    return min(2 ** max(math.floor(-math.log2(largest)), 0), MOST_MAGNIFIED) if largest else 1


def _in_the_whole(fault: Fault, shape: torch.Size, start: int, factor: int) -> Fault:
    """The rule's complaint about a magnified window, in terms of the result itself."""
    mismatch: Mismatch = fault.evidence
    got, expected, bound = (widen(each.tensor()) for each in (mismatch.got, mismatch.expected, mismatch.bound))
    if isinstance(mismatch, Drift):
        errors = finite((got - expected).abs())
        offset = int(errors.argmax())
        element = WrongElement(mismatch.name, start + offset, float(errors[offset]) / factor / 2, mismatch.excess)
        return Fault(Wrong.VALUES, str(fault), element)
    wrong = mismatch.wrong()
    offset = int(wrong.nonzero()[0])
    allowed = float(bound.expand(got.shape)[offset]) / factor
    index = [int(each) for each in torch.unravel_index(torch.tensor(start + offset), shape)] if shape else ""
    values = f"got {got[offset].item() / factor:.8g}, expected {expected[offset].item() / factor:.8g} ± {allowed:.2g}"
    count = f"{int(wrong.sum()):,} of the {wrong.numel():,} elements around it differ"
    message = f"{mismatch.name}{index}: {values} ({count})"
    return Fault(Wrong.VALUES, message, WrongElement(mismatch.name, start + offset, allowed, mismatch.excess))


@dataclass(frozen=True)
class ReferenceRun:
    reference: Reference
    inputs: list[Any]

    def of_one_row(self, name: str, expected: torch.Tensor, position: int) -> tuple[ReferenceRun, range]:
        """A cheaper run that gives the element's row of the result, and that row's positions. Or else this one."""
        rows = len(expected) if expected.dim() else 1
        row, width = position // (expected.numel() // rows), expected.numel() // rows
        for inputs in self._narrowed(rows, row) if rows > 1 else ():
            with contextlib.suppress(Exception):
                part, whole = self.reference(inputs)[name], expected[row : row + 1]
                if part.shape == whole.shape and worst_element(part, whole)[1] <= 1:
                    return replace(self, inputs=inputs), range(row * width, (row + 1) * width)
        return self, range(expected.numel())

    def _narrowed(self, rows: int, row: int) -> Iterator[list[Any]]:
        """With that row of every input that has so many, and then of the first alone, as in a square product."""
        batched = [
            i for i, each in enumerate(self.inputs) if isinstance(each, torch.Tensor) and each.shape[:1] == (rows,)
        ]
        if any(self.inputs[index].numel() > WORTH_SLICING for index in batched):
            for chosen in (batched, batched[:1]):
                yield [each[row : row + 1].clone() if i in chosen else each for i, each in enumerate(self.inputs)]

    def trusted(self, name: str, window: slice, expected: torch.Tensor, factor: int) -> Trusted:
        def magnified(values: torch.Tensor) -> Results:
            return {name: values * factor if inexact(values) else values}

        def evaluate(transform: Transform, steps: Steps | None) -> Results:
            inputs = tree_map_only(
                torch.Tensor, lambda t: transform(t).clone() if inexact(t) else t.clone(), self.inputs
            )
            for wide, each in zip(tensors_in(inputs).values(), tensors_in(self.inputs).values()):
                if steps and _is_float(each):
                    steps.admit(wide, each.dtype)
            with steps.following() if steps else contextlib.nullcontext():
                result = self.reference(inputs)[name]
            return magnified(result.reshape(-1)[window].cpu())

        samples = [each.reshape(-1)[:WINDOW].cpu() for each in tensors_in(self.inputs).values() if _is_float(each)]
        return Trusted(evaluate, magnified(expected), samples, TOLERANCE)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and inexact(value)
