"""Which values each tensor holds: they have what `table.py` sees in the examples, and the reference takes them."""

from __future__ import annotations

from typing import Any

import torch

from opcheck.case import Call, Dense, Layout
from opcheck.case.values import UNIQUE_PATTERNS
from opcheck.domain import Tensor
from opcheck.infer import table
from opcheck.infer.derived import keep_derived_arguments
from opcheck.infer.draft import Draft, Loosening
from opcheck.infer.probes import Handling
from opcheck.infer.related import infer_related
from opcheck.infer.table import NO_REPEATS, Options, Pattern
from opcheck.relations import counting_up, within_the_unit_circle
from opcheck.support.tensors import as_bytes, inexact

SEEDS = (0, 12)
LARGEST_FOR_THE_CPU = 2**18  # elements of a tensor
WITHOUT_A_PATTERN = ("normal", "normal", "integers")  # the last has repeats, and is no index by mere truncation
WITH_A_WIDER_RANGE = ("normal", "normal", "large")
RANGES = ((None, None), (0, None), (None, 0), (-1, 1), (0, 1), (1, None))  # from the widest


def infer_values(draft: Draft) -> None:
    dense = {name: tensor for name, tensor in draft.example.call.tensors.items() if isinstance(tensor, Dense)}
    for name, tensor in dense.items():
        _infer_layout(draft, name, tensor)
    has_indices = not all(inexact(tensor.dtype) for tensor in dense.values())
    if has_indices and max(tensor.numel for tensor in dense.values()) <= LARGEST_FOR_THE_CPU:
        draft.prober.try_the_cpu(draft.example.call)  # each bad index would cost a GPU's worker
    infer_related(draft)
    for name, tensor in dense.items():
        if (
            tensor.numel
            and tensor.dtype != torch.bool
            and name not in draft.computed
            and not _is_only_written(draft, name)
        ):
            (_infer_floats if inexact(tensor.dtype) else _infer_integers)(draft, name)
    keep_derived_arguments(draft)


def _infer_layout(draft: Draft, name: str, tensor: Dense) -> None:
    """An op for column-major or channels-last input has that as its simplest layout."""
    if not tensor.layout.order:
        return
    param, prober, call = draft.tensors[name], draft.prober, draft.example.call
    if prober.handling(call.with_inputs({name: tensor.with_layout(Layout())})) < prober.handling(call):
        layouts = dict.fromkeys([tensor.traits[0], *param.layouts])
        draft.tensors[name] = param.but(layouts=list(layouts), order=tensor.layout.order)


def _is_only_written(draft: Draft, name: str) -> bool:
    """An output buffer shows nothing, whatever `torch.empty` has left in it. Zeros may be meant."""
    if name not in draft.prober.mutated or not as_bytes(draft.example.call.tensors[name].tensor()).any():
        return False
    one, other = (draft.drawn(name, draft.tensors[name], seed=seed) for seed in SEEDS)
    return draft.prober.ask(one, other).same == (True,)


def _is_valid(draft: Draft, name: str, param: Tensor, kind: str = "normal") -> bool:
    return all(draft.prober.is_valid(draft.drawn(name, param, kind, seed)) for seed in SEEDS)


def _keep(draft: Draft, name: str, predicate: str, without: Options, kinds: tuple[str, ...], **options: Any) -> None:
    """`without` are the tensor's options if the op does not rely on this. `kinds` of values show whether it does."""

    def apply(looser: Draft) -> None:
        looser.tensors[name] = looser.tensors[name].but(**without)

    def witnesses(looser: Draft) -> list[Call]:
        return [
            looser.call(tensors={name: looser.tensors[name]}, kind=kind, seed=12 * n) for n, kind in enumerate(kinds)
        ]

    draft.loosenings.append(Loosening(name, predicate, apply, witnesses, needs_every_witness=True, **options))


# Floating-point tensors.


def _infer_floats(draft: Draft, name: str) -> None:
    shown, free = draft.values_shown(name), draft.tensors[name]
    hull = table.float_range(shown)
    for pattern in table.shared(table.float_patterns(values) for values in shown):
        shaped = free.but(**pattern.options)
        if not pattern.sets_the_range and (ranged := _with_widest_range(draft, name, shaped, hull)):
            draft.tensors[name] = ranged
            _keep(draft, name, pattern.predicate, {"pattern": None}, WITHOUT_A_PATTERN)
            _keep_the_range(draft, name, shown, hull)
            return
        if pattern.sets_the_range and _is_valid(draft, name, shaped):
            draft.tensors[name] = shaped
            if plain := _with_widest_range(draft, name, free, hull):
                without = {"pattern": None, "low": plain.low, "high": plain.high}
                kinds = WITH_A_WIDER_RANGE if pattern.name is within_the_unit_circle else WITHOUT_A_PATTERN
                _keep(draft, name, pattern.predicate, without, kinds)
            return
    if ranged := _with_widest_range(draft, name, free, hull):
        draft.tensors[name] = ranged
        _keep_the_range(draft, name, shown, hull)
    else:
        draft.freeze(name)


def _with_widest_range(draft: Draft, name: str, param: Tensor, hull: Options) -> Tensor | None:
    """That the reference takes. None if it takes not even the example's."""
    if not hull:
        return param if _is_valid(draft, name, param) else None
    for low, high in (*RANGES, (hull["low"], hull["high"])):
        holds = (low is None or low <= hull["low"]) and (high is None or hull["high"] <= high)
        if holds and _is_valid(draft, name, ranged := param.but(low=low, high=high)):
            return ranged
    return None


def _keep_the_range(draft: Draft, name: str, shown: list[torch.Tensor], hull: Options) -> None:
    """Of values that have one sign, unless they are only plain test data."""
    param = draft.tensors[name]
    if not hull or hull["low"] < 0 < hull["high"] or (param.low, param.high) == (hull["low"], hull["high"]):
        return
    is_buffer_of_zeros = param.mutated and hull["low"] == hull["high"] == 0
    if all(map(table.is_constant, shown)) and shown[0].numel() > 1 and not is_buffer_of_zeros:
        return  # ones and zeros are how people write weights
    if all(map(table.is_like_rand, shown)):
        hull = {
            "low": -1 if param.low is None else param.low,
            "high": 1,
        }  # a gate may be negative, but past 1 a recurrence blows up
        if _is_valid(draft, name, param, "large"):
            return
    draft.tensors[name] = param.but(**hull)
    predicate = "all zeros" if is_buffer_of_zeros else f"within [{hull['low']:g}, {hull['high']:g}]"
    _keep(draft, name, predicate, {"low": param.low, "high": param.high}, WITH_A_WIDER_RANGE)


# Integer tensors. `bounds.py` finds how far their values may go.


def _infer_integers(draft: Draft, name: str) -> None:
    shown = draft.values_shown(name)
    plain = draft.tensors[name].but(**table.integer_range(shown[0]))
    sizes = [example.sizes for example in draft.examples_with(name)]
    patterns = table.shared(map(table.integer_patterns, shown, sizes))
    if last_write_wins := _last_write_wins(draft, name):  # then even an example that repeats a place is no leave to
        patterns = [*(each for each in patterns if each.name is counting_up), NO_REPEATS]
    for pattern in patterns:
        shaped = plain.but(**pattern.options)
        if shaped.pattern in UNIQUE_PATTERNS:
            shaped = shaped.but(low=min(0, int(shown[0].long().min())) * (plain.sentinel is None))
        if _is_plain_test_data(draft, name, pattern, plain):
            continue
        # A call with other offsets may be invalid for what follows from them, such as a length past a cache's.
        is_source = any(name in each.of for each in draft.computed.values()) and shaped.pattern == "offsets"
        if is_source or _is_valid(draft, name, shaped):
            draft.tensors[name] = shaped
            if shaped.pattern is counting_up:
                _keep_counting(draft, name)
            elif draft.prober.has_reference and not last_write_wins:
                _keep_the_pattern(draft, name, pattern, plain)
            return
    if _is_valid(draft, name, plain):
        draft.tensors[name] = plain
    else:
        draft.freeze(name)


def _keep_the_pattern(draft: Draft, name: str, pattern: Pattern, plain: Tensor) -> None:
    knows_repeats = pattern.predicate == NO_REPEATS.predicate and _is_right_on_one_index(draft, name, plain)
    options = {
        "least": Handling.WRONG if knows_repeats else Handling.RIGHT,
        "may_be_dropped": pattern.name != "offsets",
    }
    _keep(draft, name, pattern.predicate, {"pattern": None}, WITHOUT_A_PATTERN, **options)


def _is_plain_test_data(draft: Draft, name: str, pattern: Pattern, plain: Tensor) -> bool:
    """A few `randint`s seldom repeat. An `arange` has to go before the sizes are found, or it would bound none."""
    if not (draft.prober.has_reference and (pattern.by_chance or pattern.name is counting_up)):
        return False
    if pattern.by_chance:
        return _is_valid(draft, name, plain) and not _repeats_would_race(draft, name)
    shuffled = plain.but(**NO_REPEATS.options)
    return all(draft.prober.is_right(draft.drawn(name, shuffled, seed=seed)) for seed in SEEDS)


def _repeats_would_race(draft: Draft, name: str) -> bool:
    """Whether the indices point into a tensor that is written to, and the order of the writes matters."""
    values = draft.example.call.tensors[name].tensor().long()
    top = int(values.max())
    written = [draft.example.call.tensors[each].shape for each in draft.prober.mutated]
    points_into_one = any(shape and top < shape[0] <= 4 * (top + 1) for shape in written)
    return points_into_one and _minds_order(draft, name, torch.full_like(values, top))


def _is_right_on_one_index(draft: Draft, name: str, plain: Tensor) -> bool:
    """An op that is right where every index is the same means to take repeats. Its backward may not."""
    call = draft.drawn(name, plain, "constant")
    return draft.prober.is_valid(call) and draft.prober.handling(call, gradients=True) is Handling.RIGHT


def _keep_counting(draft: Draft, name: str) -> None:
    def apply(looser: Draft) -> None:
        looser.tensors[name] = looser.tensors[name].but(pattern="unique", low=0, high=looser.tensors[name].dims[-1] - 1)

    def witnesses(looser: Draft) -> list[Call]:
        return [looser.call(tensors={name: looser.tensors[name]}, seed=seed) for seed in SEEDS]

    draft.loosenings.append(Loosening(name, "0, 1, 2, ...", apply, witnesses))


def _last_write_wins(draft: Draft, name: str) -> bool:
    """Whether the order of the rows matters only where they share an index. A GPU keeps no such order."""
    values, prober = draft.example.call.tensors[name].tensor(), draft.prober
    top = int(values.long().max())
    if not 1 < values.numel() <= top + 1 or values.dtype not in (torch.int32, torch.int64) or name in prober.mutated:
        return False
    distinct = top - torch.arange(values.numel()).view(values.shape)
    # A table with a row for each index is flipped too. Its middle row stays, so a mere lookup gives the same.
    one = top // 2 if values.numel() == top + 1 else top
    return _minds_order(draft, name, torch.full_like(distinct, one)) and not _minds_order(draft, name, distinct)


def _minds_order(draft: Draft, name: str, indices: torch.Tensor) -> bool:
    example = draft.example.call
    call = example.with_inputs({name: Dense.of(indices.to(example.tensors[name].dtype))})
    return draft.prober.minds_order(call, _flipped(call, indices.shape, draft.prober.mutated))


def _flipped(call: Call, shape: torch.Size, mutated: list[str]) -> Call:
    """With the first and last rows swapped, in each tensor that has one for each index and is not written to."""

    def flipped(tensor: torch.Tensor) -> torch.Tensor:
        for dim, size in enumerate(shape):
            order = torch.arange(size)
            order[[0, -1]] = order[[-1, 0]]
            tensor = tensor.index_select(dim, order)
        return tensor

    return call.with_inputs(
        {
            name: Dense.of(flipped(tensor.tensor()))
            for name, tensor in call.tensors.items()
            if isinstance(tensor, Dense) and tensor.shape[: len(shape)] == shape and name not in mutated
        }
    )
