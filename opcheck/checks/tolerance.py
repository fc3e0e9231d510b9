"""The tolerance rule: how far a correct op may be from the float64 result. docs/tolerance.md gives the reasons."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from opcheck.case import CONTIGUOUS, Dense
from opcheck.case.dense import Transform, dtype_name
from opcheck.checks.endings import Fault
from opcheck.kinds import Wrong
from opcheck.outcome import Mismatch
from opcheck.spec import Tolerance
from opcheck.tensors import differs, inexact, widen

Results = dict[str, torch.Tensor]
# TF32 keeps 10 bits of the mantissa. This is eight of its rounding errors, relative to the largest element.
TF32_ERROR = 8e-3
PIECE = 2**20  # elements
JUMPS = 8  # ways to nudge the inputs, in pairs of opposite sign


@dataclass
class Oracle:
    """Judges results by running a trusted function on changed copies of the inputs, and only when it has to."""

    evaluate: Callable[[Transform], Results]  # the trusted function, with each floating-point input transformed
    native: Results  # what it gives on the inputs as they are
    inputs: Sequence[torch.Tensor]
    tolerance: Tolerance
    multilinear: bool = False
    may_widen: bool = True  # a reference takes float64; the op, standing in for one, might misread it
    gradients: bool = False
    tf32: bool = False  # float32 may be worked on with the 10 bits of TF32

    def compare(
        self, name: str, got: torch.Tensor, other: torch.Tensor | None = None, label: str = "", source: str = ""
    ) -> bool:
        """Raise a Fault unless a result is right, or agrees with `other`, a second run that may be as far off.

        Returns false if it passed only because every element is undecided.
        """
        expected = self.native[name] if other is None else other
        if got.dtype == expected.dtype and _agree(got, expected, 0 if self.multilinear else 1):
            return True
        expected = self.exact[name] if other is None else other
        for bound in self._bounds(name, got):
            bound = bound if other is None else 2 * bound
            if inexact(got) and self._is_poisoned:
                spread = ~widen(got).isfinite() | (~widen(expected).isfinite() & (other is not None))
                bound = torch.where(spread & differs(got, expected), math.inf, bound)
            if not (wrong := differs(got, expected, bound)).any():
                return not differs(got, expected).any() or bool((bound < math.inf).any())
        evidence = (Dense.of(tensor, CONTIGUOUS) for tensor in (got, expected, bound.expand(got.shape)))
        message = _describe(label or name, got, expected, bound, wrong, source)
        raise Fault(Wrong.VALUES, message, Mismatch(label or name, *evidence))

    @functools.cached_property
    def with_tf32(self) -> Oracle:
        return replace(self, tf32=True)

    @functools.cached_property
    def _is_poisoned(self) -> bool:
        """Whether a NaN or an infinity among the inputs has reached the result, and so may spread within the op.

        A tiled kernel multiplies it by zeros that a formula never meets. A mask's -inf that stays one is no poison.
        """
        if not self.tolerance.nan_may_spread:
            return False
        inputs, outputs = ([widen(t) for t in some if inexact(t)] for some in (self.inputs, self.native.values()))
        if all(t.isfinite().all() for t in inputs) or all(t.isfinite().all() for t in outputs):
            return False
        return not all((t.isfinite() | t.real.isneginf()).all() for t in (*inputs, *outputs))

    def has_unsteady_shapes(self) -> bool:
        """Whether a rounding error in the inputs changes how many elements a result has, as it does for a filter."""
        step = 4 * max(self._coarsest(), _eps(torch.float32))
        for phase in range(JUMPS):
            with contextlib.suppress(Exception):
                nudge = functools.partial(_nudged_by, step, phase, False)
                moved = self.evaluate(lambda t, nudge=nudge: nudge(widen(t)).to(t.dtype))  # type: ignore[misc]
                if any(moved[name].shape != tensor.shape for name, tensor in self.native.items()):
                    return True
        return False

    @functools.cached_property
    def exact(self) -> Results:
        return self._wide or self.native

    @functools.cached_property
    def _wide(self) -> Results | None:
        return self._try(widen) if self.may_widen else None

    def _try(self, transform: Transform) -> Results | None:
        try:
            results = self.evaluate(transform)
        except Exception:  # the changed inputs left the function's domain
            return None
        alike = results.keys() == self.native.keys() and all(
            results[n].shape == t.shape for n, t in self.native.items()
        )
        return results if alike else None

    def _changed(self, change: Transform) -> Results | None:
        """The function on inputs changed in float64, and narrowed again if it takes nothing wider."""
        return self._try(lambda t: change(widen(t)) if self._wide else change(widen(t)).to(t.dtype))

    def _bounds(self, name: str, got: torch.Tensor) -> Iterator[torch.Tensor]:
        """Ever wider bounds, each costing more runs of the function than the last."""
        if name not in self.native or self.native[name].shape != got.shape:
            yield torch.zeros((), dtype=torch.float64)
            return
        exact, native = widen(self.exact[name]), widen(self.native[name])
        size = _finite(exact.abs() if inexact(exact) else torch.zeros(exact.shape)).double()
        if inexact(got):
            rule = self._multilinear if self.multilinear and self._wide else self._rounding
            for bound in rule(name, got, size):
                yield bound
        else:
            yield (bound := size)
        # Where the function's two precisions disagree about an integer or an overflow, neither can be demanded.
        undecided = differs(native, exact) & ~(native.isfinite() & exact.isfinite() & inexact(got))
        if inexact(got):
            undecided |= 4 * (size + bound.nan_to_num(0)) > torch.finfo(got.dtype).max
            # A NaN or an infinity is demanded only where one among the inputs is its cause. Otherwise it is the
            # reference's own overflow, or its product of a zero and an infinity.
            caused = exact.isnan() & self._depends_on(torch.isnan, name) | exact.isinf() & self._depends_on(
                torch.isinf, name
            )
            undecided |= ~exact.isfinite() & ~caused
        if self.tolerance.nan_may_spread:
            is_open = ~exact.isnan() & self._depends_on(torch.isnan, name)
            if is_open.any():
                undecided |= is_open & ~self._is_no_index(name, got)
        yield (bound := bound.masked_fill(undecided, math.inf))
        if not self.multilinear and self._repeatable:
            yield bound + self._jumps(name, got)

    def _is_no_index(self, name: str, got: torch.Tensor) -> torch.Tensor:
        """Which element a NaN makes an op select is open. One past the end of its dimension is wrong all the same."""
        never = torch.zeros(got.shape, dtype=torch.bool)
        if got.dtype not in (torch.int32, torch.int64) or not got.numel() or self.exact[name].min() < 0:
            return never
        # A count or a place to insert at does reach the size, as the function shows on large numbers.
        ends = (self._changed(functools.partial(_replaced, torch.isnan, value)) for value in (-6e4, 6e4))
        largest = max(int(results[name].max()) for results in (self.exact, *filter(None, ends)))
        sizes = [size for t in self.inputs for size in t.shape[-1:] if size > largest]
        return got >= max(sizes) if sizes and largest else never

    def _multilinear(self, name: str, got: torch.Tensor, size: torch.Tensor) -> Iterator[torch.Tensor]:
        magnitude = _finite(widen((self._absolute or self.exact)[name]).abs())
        work = self._coarsest(got)
        bound = _eps(got.dtype) * size + (self._length(got) / 2 + 4) * _eps(self.tolerance.accumulator) * magnitude
        bound = bound + _tiny(got.dtype) + self.tolerance.atol + self.tolerance.rtol * size
        if work > _eps(torch.float32):
            bound = bound + work * magnitude + self._length(got) * _tiny(got.dtype)
        if all(bool((widen(t) == widen(t).round()).all()) for t in self.inputs if t.is_floating_point()):
            # Small whole numbers add up exactly in any order, which shows even one dropped term.
            whole = (size == size.round()) & (magnitude == magnitude.round())
            bound = bound.masked_fill(whole & (magnitude <= 1 / max(work, _eps(torch.float32))), self.tolerance.atol)
        yield bound.masked_fill(magnitude > torch.finfo(got.dtype).max, math.inf)

    def _rounding(self, name: str, got: torch.Tensor, size: torch.Tensor) -> Iterator[torch.Tensor]:
        accumulator, work = _eps(self.tolerance.accumulator), self._coarsest(got)
        half = work if work > _eps(torch.float32) else 0.0
        rate = (self._length(got) + 32) * accumulator + 3 * half
        bound = (_eps(got.dtype) + rate + self.tolerance.rtol) * size + _tiny(got.dtype) + self.tolerance.atol
        # Formulas such as 1 + erf(x) cancel inside, where no change of the inputs shows it.
        bound = bound + 32 * min(accumulator, _eps(torch.float32))
        bound = bound + 4 * _finite((widen(self.native[name]) - widen(self.exact[name])).abs())
        yield bound
        bound = bound + 32 * min(accumulator, _eps(torch.float32)) * min(self._peak, 1000)  # as in x * a - mean * a
        for samples in (2, 12):
            sensitivity = self._sensitivity(name, samples)
            yield (wider := bound + rate * sensitivity)
        if half:
            wider = wider.masked_fill(2 * sensitivity > torch.finfo(got.dtype).max, math.inf)  # a partial sum overflows
            mirrors = (widen(r[name]).abs().nan_to_num(1, 1) for r in (self._absolute, self._negated) if r)
            wider = wider + 2 * half * functools.reduce(torch.maximum, mirrors, size).clamp(max=1)
        if self.gradients and size.numel():
            # A backward reuses rounded outputs, whose error no single element's sensitivity accounts for. Wrong
            # gradients are grossly wrong, so the margin can be wide.
            scale = (size + sensitivity.clamp(max=100 * (size.max() + 1))).max() + self._peak
            wider = (
                wider
                + (2 * rate + 3e-4 + half * self._length(got) ** 0.5 / 8) * scale
                + 32 * accumulator * self._peak**2
            )
        yield wider

    @functools.cached_property
    def _peak(self) -> float:
        return (
            max((float(_finite(widen(t).abs()).max()) for t in self.inputs if inexact(t) and t.numel()), default=1.0)
            + 0.5
        )

    def _sensitivity(self, name: str, samples: int) -> torch.Tensor:
        """The largest change of each element for a relative change of the inputs, divided by that change."""
        exact = widen(self.exact[name])
        step = 2.0**-20 if self._wide else max(8 * self._coarsest(), 2.0**-18)
        largest = torch.zeros(exact.shape, dtype=torch.float64)
        for seed in range(samples if self._repeatable else 0):
            if (nudged := self._nudged(seed, step)) is None:
                largest = largest.clamp(min=float(_finite(exact.abs()).max()))
                continue
            change = _finite((widen(nudged[name]) - exact).abs())
            # A change that does not shrink with the step is a jump, as at a tie, and says nothing about rounding.
            # In a gradient it marks a kink, where any subgradient is right.
            suspect = self._wide and not self.gradients and change.max() > step * 2**10
            if suspect and (finer := self._nudged(seed, step / 2**10)):
                change = change.masked_fill((widen(finer[name]) - exact).abs() > change / 4, 0)
            largest = torch.maximum(largest, change / step)
        return largest

    @functools.cached_property
    def _repeatable(self) -> bool:
        """An op that stands in for the reference must not widen its own bound by being erratic."""
        again = None if self.may_widen else self._try(lambda values: values)
        share = 64 * max(self._coarsest(), _eps(torch.float32))
        pairs = [(widen(self.native[name]), widen(t)) for name, t in (again or {}).items() if inexact(t) and t.numel()]
        return all(
            _finite((first - second).abs()).max() <= share * _finite(first.abs()).max() for first, second in pairs
        )

    @functools.cached_property
    def _nudged(self) -> Callable[[int, float], Results | None]:
        @functools.cache
        def nudged(seed: int, step: float) -> Results | None:
            generator = torch.Generator().manual_seed(seed)

            def nudge(values: torch.Tensor) -> torch.Tensor:
                noise = torch.randn(values.shape, dtype=torch.float64, generator=generator).clamp(-2, 2) * step
                return values + noise * (values.abs() + (values == 0) * self.gradients).nan_to_num(0, 0)

            return self._changed(nudge)

        return nudged

    def _jumps(self, name: str, got: torch.Tensor) -> torch.Tensor:
        """How far an element moves when inputs move by a rounding error, as at the edge of `floor` or `argmax`."""
        exact, step = widen(self.exact[name]), 4 * max(self._coarsest(), _eps(torch.float32))
        largest = torch.zeros(exact.shape, dtype=torch.float64)
        quantized = bool(self.tolerance.either_rounding) and got.dtype.itemsize == 1 and got.dtype != torch.bool
        for phase in range(JUMPS):
            if nudged := self._changed(functools.partial(_nudged_by, step, phase, quantized)):
                moved = widen(nudged[name])
                change = _finite((moved - exact).abs()) if inexact(got) else (moved != exact).double()
                largest = torch.maximum(largest, change)
        if not inexact(got):
            return largest.masked_fill(largest > 0, math.inf)
        # A rounding to half precision is large enough to pass a kink, beyond which the slope is another.
        steeper = 2 if self._coarsest() > _eps(torch.float32) else 16
        return torch.where(
            largest > steeper * step * (self._sensitivity(name, 12) + _finite(exact.abs())), 1.5 * largest, 0
        )

    def _depends_on(self, is_special: Transform, name: str) -> torch.Tensor:
        """The elements that change with the inputs' NaNs, or infinities, when finite numbers take their place."""
        if any(bool(is_special(widen(values)).any()) for values in self.inputs):
            low, high = (self._changed(functools.partial(_replaced, is_special, value)) for value in (-7.0, 9.0))
            if low and high:
                ends = widen(low[name]), widen(high[name])
                return ends[0].isfinite() & ends[1].isfinite() & (ends[0] != ends[1])
        return torch.zeros(self.native[name].shape, dtype=torch.bool)

    @functools.cached_property
    def _absolute(self) -> Results | None:
        return self._changed(lambda values: values.abs().to(values.dtype).nan_to_num(0, 0))

    @functools.cached_property
    def _negated(self) -> Results | None:
        return self._changed(torch.neg)

    def _coarsest(self, *outputs: torch.Tensor) -> float:
        """Work between the inputs and the output may be rounded to any of their dtypes but an 8-bit one."""
        dtypes = [t.dtype for t in (*self.inputs, *outputs) if inexact(t) and t.dtype.itemsize > 1]
        return max(map(_eps, dtypes + [torch.float16] * self.tf32), default=0.0)  # float16 has those 10 bits too

    def _length(self, got: torch.Tensor) -> int:
        """An upper estimate of how many terms one element adds up."""
        return max((max((*t.shape, t.numel() // max(got.numel(), 1))) for t in self.inputs), default=0)


def is_within_tf32(mismatch: object) -> bool:
    if not isinstance(mismatch, Mismatch) or not inexact(mismatch.got.dtype) or mismatch.got.dtype.itemsize < 4:
        return False
    got, expected = widen(mismatch.got.tensor()), widen(mismatch.expected.tensor())
    return bool((got - expected).abs().max() <= TF32_ERROR * expected.abs().max() < math.inf)


def _agree(got: torch.Tensor, expected: torch.Tensor, ulps: int) -> bool:
    """The usual case, which needs no further run of the function. It goes piece by piece, for huge results."""
    if got.shape != expected.shape:
        return False
    if got.dtype.itemsize > 1 and torch.equal(got, expected):
        return True
    margin = ulps * _eps(got.dtype) if inexact(got) else 0
    for one, other in zip(got.reshape(-1).split(PIECE), expected.reshape(-1).split(PIECE)):
        one, other = widen(one), widen(other)
        if not (torch.equal(one, other) or (margin and ((one - other).abs() <= margin * _finite(other.abs())).all())):
            return False
    return True


def _nudged_by(step: float, phase: int, moves_round_numbers: bool, values: torch.Tensor) -> torch.Tensor:
    """Equal values stay equal and round numbers stay put: a tie or a threshold is no rounding error."""
    noise = torch.sin(values.real * (4099.0 + 1021 * (phase // 2)) + phase * math.pi).nan_to_num(0).sign()
    stays = (values.real * 8 % 1 == 0) & (not moves_round_numbers)
    return torch.where(stays, values, values * (1 + step * noise))


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _tiny(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).smallest_normal * _eps(dtype)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def _replaced(is_special: Transform, value: float, values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(is_special(values), value)


def _describe(
    name: str, got: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor, wrong: torch.Tensor, source: str
) -> str:
    index = tuple(wrong.nonzero()[0].tolist())
    place = f"{name}{list(index)}" if index else name
    shown = [f"{value:.8g}" if inexact(got) else str(value) for value in (got[index].item(), expected[index].item())]
    allowed = float(bound.expand(got.shape)[index])
    margin = f" ± {allowed:.2g}" if allowed and expected[index].isfinite() else ""
    count = f"{int(wrong.sum())} of {got.numel()} {dtype_name(got.dtype)} elements differ"
    return f"{place}: got {shown[0]}, expected {shown[1]}{margin}{source} ({count})"
