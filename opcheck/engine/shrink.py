"""Making a failing case small: fewer calls, then sizes, layouts, choices and values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from opcheck.case import Call, Case, Dense, Layout, Sparse
from opcheck.domain import Size, Tensor
from opcheck.spec import Spec
from opcheck.strategies.edits import (
    broadcast_dims,
    plain_input,
    refilled,
    refilled_input,
    resized,
    with_dtype,
    with_plain_layouts,
    without_broadcast,
)
from opcheck.tensors import inexact, widen

Edit = Callable[[Call], Call]


class OutOfAttempts(Exception):
    """Raised by a predicate to end shrinking with the smallest case so far."""


def shrink(spec: Spec, case: Case, fails: Callable[[Case], bool]) -> Case:
    """The smallest case that was reached for which `fails` holds. No case is tried twice."""
    shrinker = _Shrinker(spec, case, fails)
    try:
        while True:
            before = shrinker.case
            shrinker.structure()
            if shrinker.case == before:
                break
        shrinker.values()
        shrinker.structure()
    except OutOfAttempts:
        pass
    return shrinker.case


class _Shrinker:
    def __init__(self, spec: Spec, case: Case, fails: Callable[[Case], bool]) -> None:
        self.spec, self.case, self.fails = spec, case, fails
        self.tried = {_key(case)}

    def attempt(self, case: Case) -> bool:
        key = _key(case)
        if key in self.tried:
            return False
        self.tried.add(key)
        if not self.fails(case):
            return False
        self.case = case
        return True

    def edit(self, change: Edit) -> bool:
        """Try a change on all calls together, as a cache may need them alike, and then on each alone."""
        calls = self.case.calls
        if self.attempt(self.case.with_calls(*map(change, calls))):
            return True
        singly = (self.case.with_calls(*calls[:i], change(calls[i]), *calls[i + 1 :]) for i in range(len(calls)))
        return 1 < len(calls) <= 3 and any(map(self.attempt, singly))

    def structure(self) -> None:
        spec = self.spec
        self.drop_calls()
        for option in self.case.options:
            if option not in ("compiled", "count", "sparse"):  # without these it is another test, not a smaller one
                self.attempt(self.case.without(option))
        # Long jumps first: each attempt may cost a compilation or a new process.
        self.edit(lambda call: with_plain_layouts(spec, call))
        any(self.edit(partial(self.capped, spec.sizes, cap)) for cap in (1, 2, 3))
        self.edit(partial(with_dtype, spec, dtype=spec.dtypes[0]))
        for name in sorted(spec.sizes, key=lambda name: -(self.case.call.sizes[name] or 0)):
            self.reduce(name)
        for gone, kept in itertools.permutations(spec.sizes, 2):
            if spec.sizes[gone].optional and (self.case.call.sizes[gone] or 0) > 1:
                self.edit(partial(self.folded, gone, kept))
        for name, param in spec.tensors.items():
            while any(map(self.edit, self.simpler_inputs(name, param))):
                pass
        for name, scalar in spec.scalars.items():
            self.edit(partial(Call.with_inputs, changes={name: scalar.choices[0]}))

    def drop_calls(self) -> None:
        """Remove runs of calls, from half of them down to one."""
        run = len(self.case.calls) // 2
        while run:
            start = 0
            while start + run <= len(self.case.calls) > run:
                calls = self.case.calls
                if not self.attempt(self.case.with_calls(*calls[:start], *calls[start + run :])):
                    start += run
            run //= 2

    def capped(self, names: Iterable[str], cap: int, call: Call, from_end: bool = False) -> Call:
        changes: dict[str, int | None] = {}
        for name in names:
            size, value = self.spec.sizes[name], call.sizes[name]
            if value is not None and cap <= 1 and size.optional:
                changes[name] = None
            elif value is not None and (value > size.nearest(cap) or value == 0):  # 1 is plainer than 0
                changes[name] = size.nearest(cap)
        return resized(self.spec, call, changes, from_end)

    def folded(self, gone: str, kept: str, call: Call) -> Call:
        """A batch dimension merged into another size, for faults that go by the total number of rows."""
        total = (call.sizes[gone] or 1) * (call.sizes[kept] or 1)
        valid = call.sizes[kept] is not None and self.spec.sizes[kept].allows(total)
        return resized(self.spec, call, {gone: None, kept: total}) if valid else call

    def reduce(self, name: str) -> None:
        def current() -> int:
            return max(call.sizes[name] or 0 for call in self.case.calls)

        def reduce_to(cap: int) -> bool:
            equal = [other for other, value in self.case.call.sizes.items() if value == current()]
            groups = [[name], equal] if len(equal) > 1 else [[name]]  # some faults need two sizes to stay equal
            edits = (partial(self.capped, group, cap, from_end=end) for group in groups for end in (False, True))
            return any(map(self.edit, edits))

        while any(map(reduce_to, _smaller(self.spec.sizes[name], current()))):
            pass

    def simpler_inputs(self, name: str, param: Tensor) -> Iterator[Edit]:
        def on_input(change: Callable[[Dense | Sparse], Dense | Sparse | None]) -> Edit:
            return lambda call: call.with_inputs({name: change(call.tensors[name])}) if name in call.tensors else call

        if (tensor := self.case.call.tensors.get(name)) is None:
            return
        if param.optional:
            yield on_input(lambda _: None)
        yield on_input(lambda each: plain_input(param, each))
        if broadcast_dims(param, tensor, self.case.call.sizes):
            yield lambda call: without_broadcast(self.spec, call, name)
        for simpler in _simpler_sparse(tensor) if isinstance(tensor, Sparse) else _simpler_dense(tensor, param):
            yield on_input(lambda each, simpler=simpler: simpler if each == tensor else each)  # type: ignore[misc]

    def values(self) -> None:
        if self.edit(lambda call: refilled(self.spec, call, "counting")):
            return
        for name, param in self.spec.tensors.items():
            for index in range(len(self.case.calls)):
                self.simplify_values(index, name, param)

    def simplify_values(self, index: int, name: str, param: Tensor) -> None:
        def attempt(tensor: Dense | Sparse) -> bool:
            calls = list(self.case.calls)
            calls[index] = calls[index].with_inputs({name: tensor})
            return self.attempt(self.case.with_calls(*calls))

        def current() -> Dense | Sparse:
            return self.case.calls[index].tensors[name]

        if name not in self.case.calls[index].tensors:
            return
        if attempt(refilled_input(param, current(), self.case.calls[index].sizes, "counting", 0)):
            return
        if param.pattern not in (None, "two_four") or param.low is not None or param.high is not None:
            return
        dtype = current().dtype
        if inexact(dtype) and not dtype.is_complex:
            any(
                attempt(current().with_values(widen(current().tensor()).round(decimals=d).to(dtype))) for d in (0, 1, 2)
            )
        count = current().tensor().numel()
        for pieces in (1, 2, 4, 8, 16):
            for start in range(0, count, length := max(count // pieces, 1)):
                values = current().tensor().clone(memory_format=torch.contiguous_format)
                values.view(-1)[start : start + length] = 0
                attempt(current().with_values(values))


def _key(case: Case) -> int:
    calls = [
        (*call.sizes.items(), *(t if isinstance(t, Dense | Sparse) else repr(t) for t in call.inputs.values()))
        for call in case.calls
    ]
    return hash((*calls, *case.options.items()))


def _smaller(size: Size, value: int) -> Iterator[int]:
    """The smallest values, then ever shorter steps down, which find a threshold such as 129 quickly."""
    yield 1
    steps = (value >> shift for shift in range(1, value.bit_length()))
    candidates = (
        size.nearest(target) for target in (2, 3, *(value - step for step in steps), value - size.multiple_of)
    )
    yield from (target for target in dict.fromkeys(candidates) if 1 < target < value)
    # Where only the remainder by some tile matters, few steps down keep it.
    yield from (target for tile in (4, 8, 16, 32, 64, 128, 256, 1024) for target in (tile + 1, tile) if target < value)


def _simpler_layouts(layout: Layout, rank: int) -> Iterator[Layout]:
    layout = layout.fitted(rank)
    yield layout
    for name, plain in (("order", ()), ("expanded", ()), ("stepped", ()), ("pad", 0), ("offset", 0)):
        yield replace(layout, **{name: plain}).fitted(rank)  # type: ignore[arg-type]
    if layout.order:
        yield replace(layout, order=(-1, -2))
    yield replace(layout, pad=min(layout.pad, 1), offset=min(layout.offset, 1), expanded=layout.expanded[:1])


def _simpler_dense(tensor: Dense, param: Tensor) -> Iterator[Dense]:
    for layout in _simpler_layouts(tensor.layout, len(tensor.shape)):
        if layout != tensor.layout and {*layout.names(len(tensor.shape))} <= {*param.usable_layouts}:
            yield tensor.with_layout(layout)


def _simpler_sparse(tensor: Sparse) -> Iterator[Sparse]:
    entries, values = tensor.entries, tensor.tensor()
    for layout in _simpler_layouts(tensor.index_layout, 2):
        yield replace(tensor, index_layout=layout)
    for layout in _simpler_layouts(tensor.values.layout, len(tensor.values.shape)):
        if layout != tensor.values.layout:
            yield replace(tensor, values=tensor.values.with_layout(layout))
    yield replace(tensor, index_dtype=torch.int64)
    if not tensor.coalesced:
        yield replace(tensor, coalesced=True).with_entries(entries, values)
    # Each matrix of a compressed batch loses the same positions, so that their counts stay equal.
    each = tensor.values.shape[len(tensor.batch)]
    for run in dict.fromkeys(max(each >> shift, 1) for shift in range(1, 5)):
        for start in range(0, each if each > 1 else 0, run):
            keep = [row for row in range(len(entries)) if not start <= row % each < start + run]
            yield tensor.with_entries([entries[row] for row in keep], values[keep])
