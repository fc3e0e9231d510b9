"""Asking the op where to look: the calls on both sides of each threshold at which it takes another path.

The op is run dry, so a survey builds no kernel. It only proposes calls, which the search then judges like any other.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from opcheck.case import Call
from opcheck.case.call import Input, Sizes
from opcheck.compat.triton.autotuners import first_triton_configs
from opcheck.inputs.simplest import simplest_call
from opcheck.inputs.sizes import LONG, fitted, simplest_sizes
from opcheck.model.spec import Spec
from opcheck.trial import usage
from opcheck.trial.backward import reached
from opcheck.trial.tracing import Trace
from opcheck.trial.trial import Trial
from opcheck.workers import child
from opcheck.workers.steps import reraise_if_users_interrupt

LENGTHS = [*(2**power for power in range(17)), 2**16 + 1]  # a threshold shows only between two of them
MOST_ELEMENTS = 2 * LENGTHS[-1]  # of one tensor; every cheap check runs on each call that is proposed
MOST_PROBES, MOST_SECONDS = 600, 4.0
SLOW_PROBE = 0.1  # seconds, after which a size grows no further
MOST_CONSTANTS = 24
MOST_CAPACITIES = 3
MOST_PAIRS = 6
MOST_BRANCHES_FOLLOWED = 6
SMALLEST_CAPACITY = LONG[-2]  # the drawn sizes go past any smaller one often enough


def dry_run(spec: Spec, call: Call, device: str) -> Trace | None:
    """Forward and, if there is one, backward. None if the op does not take the call."""
    if (
        device != "cpu" and not child.serving
    ):  # an index that no kernel has written could end the caller's use of its GPU
        return None
    trial, trace = Trial(spec, call, device), Trace(is_dry=True)
    inputs, again = trial.inputs(), trial.inputs()
    with (
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
        first_triton_configs(),
        trace.recording(),
    ):
        for run in (lambda: trial.invoke(inputs), lambda: reached(trial.invoke, again, trial.differentiable)):
            try:
                run()
            except BaseException as error:
                reraise_if_users_interrupt(error)
                return trace if any(getattr(each, "requires_grad", False) for each in again.values()) else None
    return trace


class Survey:
    def __init__(self, spec: Spec, device: str) -> None:
        self.spec, self.device = spec, device
        self.roomy = replace(spec, max_elements=min(MOST_ELEMENTS, spec.max_elements_at_scale or MOST_ELEMENTS))
        self.plain = simplest_call(spec, simplest_sizes(spec))
        self.sizes = [name for name, value in self.plain.sizes.items() if value is not None]
        self.constants: set[int] = set()
        self.pairs: set[tuple[int, int]] = set()
        self.branches: set[Hashable] = set()  # that any probe has taken
        self.novel: list[Call] = []  # each took a branch first
        self.traces: dict[str, Trace | None] = {}
        self.started = self.last_probe = 0.0

    def calls(self) -> Iterator[Call]:
        """Those that reach new branches come first, and then those that only launch other variants."""
        dry_run(self.spec, self.plain, self.device)  # the first call has paths of its own, which fill caches
        self.started = time.process_time()
        if not (first := self._trace(self.plain)):
            return
        self.novel.clear()
        sides = [side for name in self.sizes for side in self._thresholds(name)] if first.has_choices else []
        if first.has_choices:
            self._follow_branches()
            self._try_pairs()
        unique = {repr(call): call for call in (*self.novel, *self._past_capacities(), *sides)}
        yield from unique.values()

    def _at(self, call: Call, sizes: Sizes, kind: str = "normal") -> Call:
        scalars = {name: call.inputs[name] for name in self.spec.scalars}
        return simplest_call(self.spec, sizes, kind=kind).with_inputs(scalars)

    def _grown(self, call: Call, name: str, length: int) -> Sizes | None:
        """The other sizes give way as far as they must."""
        sizes = fitted(self.roomy, {**call.sizes, name: length}, spare=[name])
        return sizes if sizes[name] == length and self.spec.sizes[name].at_scale.allows(length) else None

    def _trace(self, call: Call) -> Trace | None:
        key = repr((call.sizes, [call.inputs[name] for name in self.spec.scalars]))
        self.last_probe = 0
        if key not in self.traces and not self._is_spent:
            start = time.process_time()
            self.traces[key] = trace = dry_run(self.spec, call, self.device)
            self.last_probe = time.process_time() - start
            if trace:
                trace.skipped.clear()  # they hold the tensors
                usage.add(trace.paths())
                self.constants |= trace.constants
                self.pairs |= trace.pairs
                self.novel += [] if trace.branches <= self.branches else [call]
                self.branches |= trace.branches
        return self.traces.get(key)

    @property
    def _is_spent(self) -> bool:
        return len(self.traces) >= MOST_PROBES or time.process_time() - self.started > MOST_SECONDS

    def _signature(self, sizes: Sizes, name: str, length: int) -> Hashable | None:
        trace = self._trace(self._at(self.plain, {**sizes, name: length}))
        return trace and trace.signature

    def _thresholds(self, name: str) -> Iterator[Call]:
        """Between each two neighbouring lengths whose paths differ, the last call on one and the first on the other."""
        size = self.spec.sizes[name].at_scale
        lengths = sorted({size.nearest(each) for each in (*LENGTHS, *self._some_constants)})
        for low, high in itertools.pairwise(lengths):
            if not (sizes := self._grown(self.plain, name, high)):
                return
            after, is_slow = self._signature(sizes, name, high), self.last_probe > SLOW_PROBE
            if after and (before := self._signature(sizes, name, low)) and before != after:
                for length in self._bisected(sizes, name, low, high):
                    yield self._at(self.plain, {**sizes, name: length})
            if is_slow:
                return

    def _bisected(self, sizes: Sizes, name: str, low: int, high: int) -> tuple[int, int]:
        """Most thresholds lie right at a power of two or a constant, so the two ends are tried first."""
        size, before = self.spec.sizes[name].at_scale, self._signature(sizes, name, low)
        guesses = [high - size.multiple_of, low + 1]
        while low < (middle := size.nearest(guesses.pop() if guesses else (low + high) // 2)) < high:
            if not (signature := self._signature(sizes, name, middle)):
                break
            low, high = (middle, high) if signature == before else (low, middle)
        return low, high

    def _follow_branches(self) -> None:
        """A path may need two numbers at once. The first leads to a new comparison, and so to a call to start from."""
        for change in self._other_scalars():
            self._trace(self.plain.with_inputs(change))
        for index in range(MOST_BRANCHES_FOLLOWED):  # the list grows meanwhile
            for call in self.novel[index : index + 1]:
                for change in self._other_scalars():
                    self._trace(call.with_inputs(change))
                for name, constant in itertools.product(self.sizes, self._some_constants):
                    if constant <= SMALLEST_CAPACITY and (other := self._with_number(call, name, constant)):
                        self._trace(other)

    def _try_pairs(self) -> None:
        """Two numbers that are compared as a pair lead to no new branch alone."""
        for pair in sorted(self.pairs)[:MOST_PAIRS]:
            for names in itertools.permutations([*self.sizes, *self.spec.shared_scalars], 2):
                call = self._with_number(self.plain, names[0], pair[0])
                call = call and self._with_number(call, names[1], pair[1])
                if call:
                    self._trace(call)

    def _with_number(self, call: Call, name: str, number: int) -> Call | None:
        """As a size or a scalar, if the domain allows it."""
        if name in self.spec.scalars:
            return call.with_inputs({name: number}) if number in self.spec.scalars[name].choices else None
        sizes = self._grown(call, name, number)
        return self._at(call, sizes) if sizes else None

    def _other_scalars(self) -> Iterator[dict[str, Input]]:
        return ({name: choice} for name, scalar in self.spec.shared_scalars.items() for choice in scalar.choices[1:])

    @property
    def _some_constants(self) -> list[int]:
        """The roundest, since those are likeliest to be sizes."""
        return sorted(self.constants, key=lambda constant: (constant.bit_count(), constant))[:MOST_CONSTANTS]

    def _past_capacities(self) -> Iterator[Call]:
        """A buffer that overflows takes no other branch. One that holds the values of a bucket needs them clustered,
        and a running maximum needs them spread out to differ from chunk to chunk.
        """
        capacities = sorted(each for each in self._some_constants if each > SMALLEST_CAPACITY and each % 64 == 0)
        for capacity, name in itertools.product(capacities[:MOST_CAPACITIES], self.sizes):
            length = self.spec.sizes[name].at_scale.nearest(2 * capacity + 1)
            if length > capacity and (sizes := self._grown(self.plain, name, length)):
                if self._trace(self._at(self.plain, sizes)) and self.last_probe <= SLOW_PROBE:
                    yield from (self._at(self.plain, sizes, kind) for kind in ("normal", "shifted", "halves"))
