"""The ways in which a case can be simpler, as choices for Hypothesis to lower."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opcheck.case import Call, Case, Dense, Layout, Sparse
from opcheck.domain import Size
from opcheck.inputs import edits
from opcheck.inputs.edits import Edit
from opcheck.model.spec import Spec
from opcheck.triage.shrink.lowering import Choice
from opcheck.triage.shrink.state import Shrinking

CallChoice = Sequence[Edit]  # a choice that changes one call

MOST_BLOCKS = 8  # a long sequence of calls loses them in blocks, until it is this short
FEW_CALLS = 3  # up to this many calls are also shrunk one by one
ABSENT = 0  # as a cap on sizes: optional dimensions go, and the others become as small as they can
TILES = (64, 32, 16, 8)
# A fault that goes by the remainder of a size is kept by few steps down, but by one of these.
TILE_EDGES = sorted({1, 2, 3, *(2**power + extra for power in range(2, 24) for extra in (0, 1))})


def rounds(shrinking: Shrinking) -> Iterator[list[Choice]]:
    """Sets of choices to lower together, each made for the case as it then is.

    Long jumps come first, because an attempt may cost a compilation or a new process.
    """
    yield from _dropping_calls(shrinking)
    options = shrinking.check.options
    optional = [name for name in shrinking.case.options if name not in options or not options[name].essential]
    yield [[partial(Case.without, option=name)] for name in optional]
    # A cache may need the calls to stay alike, so they first change together.
    count = len(shrinking.case.calls)
    groups = [range(count), *([index] for index in range(count) if 1 < count <= FEW_CALLS)]
    for indices in groups:
        for choices in _call_rounds(shrinking.spec, partial(_calls_at, shrinking, indices)):
            yield [[partial(_edited, indices, edit) for edit in choice] for choice in choices]


def _calls_at(shrinking: Shrinking, indices: Sequence[int]) -> list[Call]:
    return [shrinking.case.calls[index] for index in indices]


def _edited(indices: Sequence[int], edit: Edit, case: Case) -> Case:
    return case.with_calls(*(edit(call) if index in indices else call for index, call in enumerate(case.calls)))


def _dropping_calls(shrinking: Shrinking) -> Iterator[list[Choice]]:
    length = math.ceil(len(shrinking.case.calls) / MOST_BLOCKS)
    while len(calls := shrinking.case.calls) > 1:
        length = min(length, math.ceil(len(calls) / MOST_BLOCKS))
        # From the end, so that dropping one block does not move the next. The last call is a block of its own.
        starts = range(0, len(calls) - 1, length)
        blocks = [(start, min(start + length, len(calls) - 1)) for start in reversed(starts)]
        yield [[partial(_without_calls, *block)] for block in blocks]
        if length == 1:
            break
        length = math.ceil(length / 2)
    if (count := len(shrinking.case.calls)) > 1:
        yield [[partial(_without_calls, count - 1, count)]]


def _without_calls(start: int, stop: int, case: Case) -> Case:
    return case.with_calls(*case.calls[:start], *case.calls[stop:])


def _call_rounds(spec: Spec, current: Callable[[], list[Call]]) -> Iterator[list[CallChoice]]:
    yield _changing(current(), [[partial(edits.with_simplest_layouts, spec)]])
    yield _changing(current(), [[partial(_capped, spec, list(spec.sizes), cap, False) for cap in (ABSENT, 2, 3)]])
    yield _changing(current(), [[partial(edits.with_dtype, spec, dtype=spec.dtypes[0])]])
    # What matters may lie anywhere in a tensor, so it is cropped from each side.
    for candidates, from_end in itertools.product((_tile_edges_below, _every_size_below), (False, True)):
        for groups in (_each_size, _equal_sizes):
            yield [_size_choice(spec, names, current(), candidates, from_end) for names in groups(current())]
    if spec.inferred:  # the op may refuse every size but the multiples of some tile
        for step in TILES:
            yield [
                _size_choice(spec, names, current(), partial(_multiples_below, step), False)
                for names in _each_size(current())
            ]
    pairs = itertools.permutations(spec.sizes, 2)
    yield _changing(current(), [[partial(_folded, spec, *pair)] for pair in pairs if spec.sizes[pair[0]].optional])
    for name in spec.tensors:
        yield _changing(current(), _tensor_choices(spec, name))
    yield [_scalar_choice(spec, name, current()[-1]) for name in spec.scalars]


def _changing(calls: Sequence[Call], choices: Sequence[CallChoice]) -> list[CallChoice]:
    """Without the settings that would change nothing."""
    return [[edit for edit in choice if any(edit(call) != call for call in calls)] for choice in choices]


def _scalar_choice(spec: Spec, name: str, call: Call) -> CallChoice:
    simplest = spec.scalars[name].choices[0]
    return [] if repr(call.inputs[name]) == repr(simplest) else [partial(Call.with_inputs, changes={name: simplest})]


# Sizes.


def _largest(name: str, calls: Sequence[Call]) -> int:
    return max(call.sizes[name] or 0 for call in calls)


def _each_size(calls: Sequence[Call]) -> list[list[str]]:
    """The largest first, since Hypothesis lowers the first choice first."""
    return [[name] for name in sorted(calls[-1].sizes, key=lambda name: -_largest(name, calls))]


def _equal_sizes(calls: Sequence[Call]) -> list[list[str]]:
    """Some faults need two sizes to stay equal."""
    by_value: dict[int, list[str]] = {}
    for name in calls[-1].sizes:
        by_value.setdefault(_largest(name, calls), []).append(name)
    return [names for value, names in by_value.items() if value > 1 and len(names) > 1]


def _tile_edges_below(size: Size, value: int) -> Sequence[int]:
    return sorted({size.nearest(edge) for edge in TILE_EDGES if size.nearest(edge) < value})


def _every_size_below(size: Size, value: int) -> Sequence[int]:
    if size.choices:
        return sorted(choice for choice in size.choices if 0 < choice < value)
    return range(size.nearest(1), value, size.multiple_of)


def _multiples_below(step: int, size: Size, value: int) -> Sequence[int]:
    return [each for each in range(step, value, step) if size.allows(each)] if value % step == 0 else []


def _size_choice(
    spec: Spec,
    names: list[str],
    calls: Sequence[Call],
    candidates: Callable[[Size, int], Sequence[int]],
    from_end: bool,
) -> CallChoice:
    size, value = spec.sizes[names[0]], _largest(names[0], calls)
    caps = list(candidates(size, value))
    # A size of 0 is raised too, since 1 is the more ordinary.
    present = [call.sizes[names[0]] for call in calls if call.sizes[names[0]] is not None]
    if 0 in present and not caps:
        caps.append(1)
    if present and size.optional:
        caps.insert(0, ABSENT)
    return [partial(_capped, spec, names, cap, from_end) for cap in caps]


def _capped(spec: Spec, names: Sequence[str], cap: int, from_end: bool, call: Call) -> Call:
    changes: dict[str, int | None] = {}
    for name in names:
        size, value = spec.sizes[name], call.sizes[name]
        if value is None:
            continue
        largest = size.nearest(max(cap, 1))
        if cap == ABSENT and size.optional:
            changes[name] = None
        elif value > largest or value == 0:
            changes[name] = largest
    return edits.resized(spec, call, changes, from_end)


def _folded(spec: Spec, gone: str, kept: str, call: Call) -> Call:
    """A batch dimension merged into another size, for faults that go by the total number of rows."""
    batch, rows = call.sizes[gone], call.sizes[kept]
    if not batch or batch == 1 or not rows or not spec.sizes[kept].allows(batch * rows):
        return call
    return edits.resized(spec, call, {gone: None, kept: batch * rows})


# One tensor.

_LAYOUT_CHOICES: list[list[Callable[[Layout], dict[str, Any]]]] = [
    [lambda _: {}],  # this only drops an example's exact strides
    [lambda _: {"order": ()}, lambda layout: {"order": (-1, -2) if layout.order else ()}],
    [lambda _: {"expanded": ()}, lambda layout: {"expanded": layout.expanded[:1]}],
    [lambda _: {"stepped": ()}],
    [lambda _: {"pad": 0}, lambda layout: {"pad": min(layout.pad, 1)}],
    [lambda _: {"offset": 0}, lambda layout: {"offset": min(layout.offset, 1)}],
]


def _tensor_choices(spec: Spec, name: str) -> list[CallChoice]:
    param = spec.tensors[name]

    def on_tensor(change: Callable[[Any], Dense | Sparse | None], kind: type = object) -> Edit:
        def edit(call: Call) -> Call:
            tensor = call.tensors.get(name)
            return call.with_inputs({name: change(tensor)}) if tensor and isinstance(tensor, kind) else call

        return edit

    choices: list[CallChoice] = [[on_tensor(lambda _: None)]] if param.optional else []
    choices.append([on_tensor(partial(edits.in_simplest_layout, param))])
    choices.append([partial(_without_broadcast, spec, name)])
    for choice in _LAYOUT_CHOICES:
        choices.append([on_tensor(partial(_with_simpler_layout, param.usable_layouts, change)) for change in choice])
        choices.append([on_tensor(partial(_with_simpler_indices, change), Sparse) for change in choice])
    choices.append([on_tensor(partial(replace, index_dtype=torch.int64), Sparse)])
    choices.append([on_tensor(_coalesced, Sparse)])
    return choices


def _without_broadcast(spec: Spec, name: str, call: Call) -> Call:
    is_broadcast = name in call.tensors and edits.broadcast_dims(spec.tensors[name], call.tensors[name], call.sizes)
    return edits.without_broadcast(spec, call, name) if is_broadcast else call


def _with_simpler_layout(
    allowed: Sequence[str], change: Callable[[Layout], dict[str, Any]], tensor: Dense | Sparse
) -> Dense | Sparse:
    if isinstance(tensor, Sparse):
        return replace(tensor, values=_with_simpler_layout([*allowed, "contiguous"], change, tensor.values))  # type: ignore[arg-type]
    rank = len(tensor.shape)
    layout = replace(tensor.layout, **change(tensor.layout)).fitted(rank)
    if layout == tensor.layout or not set(layout.names(rank)) <= set(allowed):
        return tensor
    return tensor.with_layout(layout)


def _with_simpler_indices(change: Callable[[Layout], dict[str, Any]], tensor: Sparse) -> Sparse:
    return replace(tensor, index_layout=replace(tensor.index_layout, **change(tensor.index_layout)).fitted(2))


def _coalesced(tensor: Sparse) -> Sparse:
    if tensor.coalesced:
        return tensor
    return replace(tensor, coalesced=True).with_entries(tensor.entries, tensor.tensor())
