"""A few rows are repeated to a great length. Where the op works row by row, its results must repeat too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcheck.case import Call, Case
from opcheck.case.values import MATRIX_PATTERNS
from opcheck.checks.base import Effort
from opcheck.checks.scale import drawn
from opcheck.checks.scale.enlargement import (
    INT32_LIMIT,
    Enlargement,
    Unit,
    described_at,
    plain_call,
    scalars_at,
    size_of,
    unit_of_size,
)
from opcheck.checks.scale.room import require_quick_enough, require_within_ceiling, room_for
from opcheck.checks.scale.rows import PERIOD, Repeater, first_difference
from opcheck.domain import Formula, Size, ceil_div
from opcheck.inputs.sizes import simplest_sizes
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import SkipKind, Wrong
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.gradient_oracle import has_backward
from opcheck.trial.trial import Trial, differentiable

# Past the 65,535 blocks of a grid's second axis, and many times the blocks of a persistent kernel's first wave.
FIRST_LENGTH = 2**16 + 2**10
BLOCKS = [2**power for power in range(1, 11)]  # each divides that
MOST_ELEMENTS_ON_CPU = 2**26  # of one tensor, unless `max_elements` says otherwise
NOT_ROW_BY_ROW = "the op does not work row by row along that size"


class Copies(Enlargement):
    option = "copies"

    def cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        for size in spec.sizes.values():
            if size.plain is None or size.choices or size.bounds:
                continue
            length = size.nearest(FIRST_LENGTH)
            call = plain_call(spec, {**simplest_sizes(spec), size.name: size.nearest(2 * _period(spec, size))})
            is_wanted = effort.on_gpu or spec.max_elements_at_scale or not _is_drawn_in_full(spec, calls, size)
            if is_wanted and length >= FIRST_LENGTH and _repeatable_dims(spec, call, size):
                yield Case("scale", (call,), {"along": size.name, self.option: length})

    def run(self, trial: Trial, case: Case) -> None:
        spec, size, length = trial.spec, size_of(trial.spec, case), self.amount(case)
        what = self.unit(spec, case).of(length)
        if trial.random:
            raise Skip("the op is random", SkipKind.RANDOM)
        short = _short_length(spec, case)
        try:
            rows = _repeater(trial, case, trial.invoke_if_valid).find_rows(short, _step(spec, size))
        except Exception as error:
            raise Skip(NOT_ROW_BY_ROW) from error
        if not (rows or _is_a_loss_over(trial, size)):
            raise Skip(NOT_ROW_BY_ROW)
        repeater = _repeater(trial, case, trial.invoke)
        widths = {max(self.elements_for_each(spec, case)), *sorted(each.width for each in rows.values())[-1:]}
        default = MOST_ELEMENTS_ON_CPU if trial.device == "cpu" else math.inf
        require_within_ceiling(trial, length * max(widths), what, default)
        lengths = [each for each in (_rounded(length // part, spec, size) for part in (64, 8)) if short < each < length]
        with room_for(length * max(widths), what, trial.device):
            require_quick_enough(repeater.results, [short, *lengths, length], what, trial.device)
            difference = first_difference(repeater, rows, length)
        if difference:
            raise Fault(Wrong.VALUES, difference)
        if "grad" not in case.options:
            trial.leads += self._leads(trial, case, widths)

    def _leads(self, trial: Trial, case: Case, widths: set[int]) -> Iterator[Case]:
        """The backward, and then lengths at which the largest tensors pass 2^31 elements."""
        spec, size, ceiling = trial.spec, size_of(trial.spec, case), trial.spec.max_elements_at_scale
        if has_backward(trial):
            yield replace(case, options={**case.options, "grad": True})
        if self.amount(case) != size.nearest(FIRST_LENGTH) or not (ceiling or trial.device != "cpu"):
            return
        # A far narrower tensor would take the wider one past any memory.
        wide = {width for width in widths if 4 * width >= max(widths)}
        wide.add(min(width for width in self.elements_for_each(spec, case) | wide if 4 * width >= max(widths)))
        lengths = {_rounded(INT32_LIMIT // width + 2 * _period(spec, size), spec, size) for width in wide}
        if ceiling and ceiling < INT32_LIMIT:
            lengths.add(ceiling // max(widths) // _step(spec, size) * _step(spec, size))
        for length in sorted(lengths):
            if length > self.amount(case) and size.allows(length):
                yield replace(case, options={**case.options, self.option: length})

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        spec, size, length = script.spec, size_of(script.spec, case), self.amount(case)
        short = _short_length(spec, case)
        lengths = short, short + _step(spec, size), length
        scalars = {each: scalars_at(spec, {**case.call.sizes, size.name: each}) for each in lengths}
        rows = f"{_period(spec, size)}, {_repeatable_dims(spec, case.call, size)!r}"
        arguments = f"{rows}, {scalars!r}.get, {spec.mutated!r}, {_leaves(spec, case)!r}"
        return f"""\
repeater = {script.use(Repeater)}(inputs, lambda given: invoke(op, given), {arguments})
rows = repeater.find_rows({short}, {_step(spec, size)})
difference = {script.use(first_difference)}(repeater, rows, {length})
assert not difference, difference"""

    def unit(self, spec: Spec, case: Case) -> Unit:
        return unit_of_size(spec, case)

    def described(self, spec: Spec, case: Case) -> dict[str, str]:
        return described_at(spec, case, self.amount(case))

    def with_amount(self, spec: Spec, case: Case, amount: int) -> Case | None:
        size = size_of(spec, case)
        is_allowed = size.allows(amount) and amount > 2 * _period(spec, size) and amount % _block(spec, size) == 0
        return super().with_amount(spec, case, amount) if is_allowed else None


def _is_a_loss_over(trial: Trial, size: Size) -> bool:
    """A loss has no rows to compare. But it may crash on many, and its gradients do have rows."""
    is_the_batch = all(dim == 0 for dim, _ in _repeatable_dims(trial.spec, trial.call, size).values())
    return is_the_batch and all(result.dim() == 0 for result in trial.eager.values())


def _is_drawn_in_full(spec: Spec, calls: Sequence[Call], size: Size) -> bool:
    longest = drawn.LENGTHS[-1]
    sizes = drawn.smallest_beside(spec, calls, size, longest)
    return bool(spec.reference and sizes and drawn.elements_at(spec, sizes, size, longest) <= drawn.ceiling(spec))


def _repeatable_dims(spec: Spec, call: Call, size: Size) -> dict[str, tuple[int, int]]:
    """As `Repeater.dims`. Empty where repeating rows would break a pattern, or where values are bounded by the size."""
    dims = {}
    for name in call.tensors:
        param = spec.tensors[name]
        if any(size in bound.sizes for bound in param.formulas[len(param.dims) :]):
            return {}
        if uses := [dim for dim in param.dims if size in dim.sizes]:
            is_whole = param.pattern in ("all_unique", *MATRIX_PATTERNS)
            breaks_a_pattern = is_whole or (param.pattern not in (None, "whole") and param.dims[-1] in uses)
            if uses[1:] or not _block_of(uses[0], size) or breaks_a_pattern or name not in spec.plain_tensors:
                return {}
            rows = uses[0].value({**call.sizes, size.name: _period(spec, size)})
            dims[name] = param.present_dims(call.sizes).index(param.dims.index(uses[0])), rows or 0
    return dims


def _block_of(dim: Formula, size: Size) -> int | None:
    """How many of a size share a row, as those under one scale do. None if the rows are not in proportion to it."""
    if size in dim.factors and dim.sizes.count(size) == 1 and not dim.constant:
        return 1
    return next((block for block in BLOCKS if dim == ceil_div(size, block)), None)


def _block(spec: Spec, size: Size) -> int:
    return max((_block_of(dim, size) or 1 for param in spec.tensors.values() for dim in param.dims), default=1)


def _period(spec: Spec, size: Size) -> int:
    return PERIOD * _block(spec, size)


def _repeater(trial: Trial, case: Case, invoke: Callable[[dict[str, Any]], Any]) -> Repeater:
    spec, size = trial.spec, size_of(trial.spec, case)

    def scalars(length: int) -> dict[str, int | None]:
        return scalars_at(spec, {**case.call.sizes, size.name: length})

    dims = _repeatable_dims(spec, case.call, size)
    return Repeater(trial.inputs, invoke, _period(spec, size), dims, scalars, spec.mutated, _leaves(spec, case))


def _leaves(spec: Spec, case: Case) -> list[str]:
    return differentiable(spec, case.call) if "grad" in case.options else []


def _step(spec: Spec, size: Size) -> int:
    """Lengths are as round as the usual one, so that the op takes them and needs no other kernel."""
    return math.lcm(size.multiple_of, _block(spec, size), math.gcd(size.plain or 1, 128))


def _rounded(length: int, spec: Spec, size: Size) -> int:
    return -(-length // _step(spec, size)) * _step(spec, size)


def _short_length(spec: Spec, case: Case) -> int:
    """Three periods or more. No other dimension has that length or the next, so that the rows can be recognised."""
    size = size_of(spec, case)
    taken = {each for tensor in case.call.tensors.values() for each in tensor.shape}
    lengths = itertools.count(_rounded(3 * _period(spec, size), spec, size), _step(spec, size))
    return next(length for length in lengths if taken.isdisjoint((length, length + _step(spec, size))))
