"""From moves to named sizes: their formulas, their values in the simplest call, and what else they may be."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from opcheck.case import Call
from opcheck.domain import Formula, Size
from opcheck.infer.cut import LARGE, LEAST
from opcheck.infer.draft import Draft
from opcheck.infer.moves import Move
from opcheck.infer.probes import Handling
from opcheck.infer.shapes import (
    keep_a_power_of_two,
    keep_a_size_of_one,
    keep_equal_axes,
    keep_the_room,
    keep_whole_groups,
)
from opcheck.infer.slots import Numbers, Role, Slot, Slots
from opcheck.inputs.sizes import LONGEST

_EVEN_PATTERNS = ("repeated_halves", "repeated_pairs")
# Caps for a size in which the reference's work is quadratic, or is a Python loop.
QUADRATIC_CAP, LOOP_STEPS, LEAST_CAP = 260, 1200, 140
QUADRATIC_REACH, QUADRATIC_REACH_ON_CPU = 4096, 1024  # for the one or two long calls of the `scale` check


def infer_sizes(draft: Draft, slots: Slots, moves: Sequence[Move]) -> None:
    # An integer that nothing else follows is a plain choice.
    moves = [move for move in moves if any(slot.role is not Role.SCALAR for slot in move)]
    _write_formulas(draft, slots, sorted(moves, key=len, reverse=True))
    keep_equal_axes(draft, slots)
    _choose_simplest_sizes(draft)
    for name in [*draft.sizes]:
        _limit(draft, draft.sizes[name])
    for name in [*draft.sizes]:
        keep_the_room(draft, draft.sizes[name])
        keep_a_size_of_one(draft, draft.sizes[name])
        keep_a_power_of_two(draft, draft.sizes[name])
        keep_whole_groups(draft, draft.sizes[name])


def _solved(moves: Sequence[Move], numbers: Numbers) -> tuple[list[int], dict[Slot, int]]:
    """The value of each move's size, and what is left of each slot when it is divided by its sizes."""
    left = {slot: numbers[slot] - stays for move in moves for slot, stays in move.items()}
    values = []
    for move in moves:
        values.append(value := math.gcd(*(left[slot] for slot in move if slot.role is not Role.BOUND)))
        for slot in move:
            left[slot] = left[slot] // value if value else 1
    return values, left


def _write_formulas(draft: Draft, slots: Slots, moves: Sequence[Move]) -> None:
    values, scales = _solved(moves, slots.real)
    scales |= {slot: scale for slot, scale in _solved(moves, slots.base)[1].items() if slot.role is Role.BOUND}
    order = [*slots.real]
    sizes: list[Size] = []
    for move, value in zip(moves, values):
        # It is named after the slot that it is the largest part of.
        def share(slot: Slot) -> tuple[bool, int, int, int]:
            is_value = slot.role in (Role.BOUND, Role.TOTAL)
            return is_value, sum(slot in other for other in moves), scales[slot], order.index(slot)

        label = _label(min(move, key=share))
        label += "_" * sum(size.name.rstrip("_") == label for size in sizes)
        sizes.append(Size(label, example=value))
    for size, _ in sorted(zip(sizes, moves), key=lambda each: min(map(order.index, each[1]))):
        draft.sizes[size.name], draft.example_sizes[size.name] = size, size.example
    for slot, scale in scales.items():
        factors = tuple(size for size, move in zip(sizes, moves) if slot in move)
        stays = next(move[slot] for move in moves if slot in move)
        if scale:  # or a bound is no whole multiple of its sizes, and stays as it is
            _set_formula(draft, slots, slot, Formula(factors, scale, stays))


def _label(slot: Slot) -> str:
    name = re.sub(r"\W+", "_", slot.argument).strip("_")
    return f"{name}_{slot.dim}" if slot.role is Role.DIMENSION else name


def _set_formula(draft: Draft, slots: Slots, slot: Slot, formula: Formula) -> None:
    name = slot.argument
    if slot.role is Role.SCALAR:
        draft.scalars[name] = formula
    elif slot.role is Role.DIMENSION:
        dims = draft.tensors[name].dims
        draft.tensors[name] = draft.tensors[name].but(*dims[: slot.dim], formula, *dims[slot.dim + 1 :])
    else:
        gap = slots.bounds[name].gap if slot.role is Role.BOUND else 0
        param = draft.tensors[name]
        draft.tensors[name] = param.but(low=min(param.low, 1), high=formula - gap)  # type: ignore[type-var]


def _choose_simplest_sizes(draft: Draft) -> None:
    """Most calls differ in one way from the simplest, so that should be small, and one on which the op is right."""
    chosen = _small_sizes_that_do(draft, draft.prober.affordable_handling)
    # Each backward may have kernels to build, so it is asked about other sizes only where it minds these.
    with_gradients = functools.partial(draft.prober.essential_handling, gradients=True)
    if chosen and with_gradients(call := draft.call(chosen)) is Handling.WRONG:
        if with_gradients(draft.call()) is Handling.RIGHT:
            draft.suspects.append(call)
            chosen = _small_sizes_that_do(draft, with_gradients)
    for name, value in chosen.items():
        draft.replace_size(replace(draft.sizes[name], example=value))


def _small_sizes_that_do(draft: Draft, handling_of: Callable[[Call], Handling]) -> dict[str, int]:
    """On which the op does as well as on the example's."""
    on_real_sizes = functools.cache(lambda: draft.prober.handling(draft.call()))

    def will_do(sizes: dict[str, int]) -> bool:
        call = draft.call(sizes)
        handling = handling_of(call) if draft.prober.ask(call).accepted else Handling.UNKNOWN
        return handling is Handling.RIGHT or (handling is not Handling.UNKNOWN and handling is on_real_sizes())

    wanted = _small_sizes(draft)
    if not wanted or will_do(wanted):
        return wanted
    chosen: dict[str, int] = {}
    for name in wanted:
        candidates = dict.fromkeys([wanted[name], 64, 128, 512])
        smaller = (value for value in candidates if wanted[name] <= value < (draft.sizes[name].plain or 0))
        if value := next((value for value in smaller if will_do(chosen | {name: value})), None):
            chosen[name] = value
    return chosen


def _small_sizes(draft: Draft) -> dict[str, int]:
    """Outer sizes go first and stay multiples of 16, since Triton compiles for those and for the innermost."""
    real = {name: size.plain or 0 for name, size in draft.sizes.items()}
    sizes, tensors = dict(real), draft.free_tensors.values()
    inner = {size.name for param in tensors if len(param.dims) > 1 for size in param.dims[-1].sizes}
    inner |= {size.name for scalar in draft.scalars.values() if isinstance(scalar, Formula) for size in scalar.sizes}
    while True:
        large = [param for param in tensors if math.prod(param.shape(sizes)) > LARGE]
        names = {size.name for param in large for dim in param.dims for size in dim.sizes if sizes[size.name] > LEAST}
        if not names:
            break
        name = max(sorted(names), key=lambda name: (name not in inner, sizes[name]))
        sizes[name] = max(sizes[name] // 2 // LEAST * LEAST, LEAST)
    smaller = {name: value for name, value in sizes.items() if value != real[name]}
    for name in smaller:  # sizes that have become equal would let a mix-up of them pass
        while [*sizes.values()].count(sizes[name]) > 1 and sizes[name] + LEAST < real[name] and name not in inner:
            smaller[name] = sizes[name] = sizes[name] + LEAST
    return smaller


def _limit(draft: Draft, size: Size) -> None:
    """What the reference asks of a size. What only the op asks, the search finds as a limit."""
    value, real = size.plain or 0, draft.example_sizes[size.name] or 0

    def allows(target: int, others: bool = False) -> bool:
        # `others` lowers every size together, since one may have to stay below another.
        lowered = {
            name: min(other.plain or 0, other.nearest(max(target, 1)))
            for name, other in draft.sizes.items()
            if others and other.plain
        }
        return draft.prober.allows(draft.call(lowered | {size.name: target}))

    least_step = 2 if _must_be_even(draft, size) else 1
    common = math.gcd(value, real)
    steps = [step for step in range(least_step, common + 1, least_step) if common % step == 0] or [1]
    step = next((s for s in steps if allows(value + s) or (value - s > 1 and allows(value - s))), steps[-1])
    limited = replace(size, multiple_of=step, min=0 if not value or allows(0) or allows(0, others=True) else 1)
    if step == 1 and value > 3 and not (allows(2) or allows(3)) and allows(1):  # which then only broadcasts
        limited = replace(limited, min=2)
    is_power = value > 1 and not value & (value - 1)
    if is_power and step > value // 4 and allows(2 * value) and not any(allows(value // 2 * n) for n in (3, 5, 6, 7)):
        powers = [2**n for n in range(14) if 2**n > 2 * value or allows(2**n)]
        limited = replace(size, choices=sorted({value, real, *powers}))
    draft.replace_size(_affordable(draft, limited))


def _must_be_even(draft: Draft, size: Size) -> bool:
    return any(p.pattern in _EVEN_PATTERNS and p.dims[-1] == Formula.of(size) for p in draft.tensors.values())


def _affordable(draft: Draft, size: Size) -> Size:
    """With a cap, if the reference's work is quadratic in the size, or is a Python loop."""
    on_cpu = draft.prober.settings.device == "cpu"
    if size.choices or not (draft.prober.has_reference or on_cpu):
        return size
    low, high = size.nearest(64), size.nearest(128)
    others = {name: other.nearest(2) for name, other in draft.sizes.items() if (other.plain or 0) > 2}
    for rest in (others, {}):  # small ones are cheaper, and show the growth more clearly
        small, large = (draft.prober.ask(draft.call(rest | {size.name: value}), measure=True) for value in (low, high))
        if small.steps and large.steps and high > low:
            loop = (large.steps - small.steps) / (high - low)
            least = max(LEAST_CAP, size.plain or 0)
            if large.peak > 3 * small.peak:
                reach = QUADRATIC_REACH_ON_CPU if on_cpu else QUADRATIC_REACH
                return replace(size, max=max(QUADRATIC_CAP, least), reach=None if loop > 0 else reach)
            cap = int(LOOP_STEPS / loop) if loop > 0 else LONGEST
            return replace(size, max=max(cap, least)) if cap < LONGEST else size
    return size
