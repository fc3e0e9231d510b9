"""invariance: with `batch_invariant=`, a row gets the same bits in any batch, and at any place in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import CostlyCheck, Effort, Failure, Needs, RunCase
from opcheck.checks.selection import largest_plain_calls
from opcheck.checks.with_gradients import WITH_GRADIENTS
from opcheck.domain import Formula
from opcheck.inputs.edits import with_dtype
from opcheck.inputs.simplest import simplest_call
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind, SkipKind
from opcheck.model.outcome import Failed
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.clock import busy_seconds
from opcheck.support.tensors import inexact
from opcheck.trial.batches import Batches
from opcheck.trial.gradient_oracle import NO_BACKWARD, has_backward
from opcheck.trial.tracing import Trace
from opcheck.trial.trial import Trial, differentiable

MOST_ROWS = 4100  # past the last threshold of most kernels, and no round number
MOST_ELEMENTS_ON_CPU, MOST_ELEMENTS_ON_GPU = 2**22, 2**26
SLOW_BATCH = 0.15  # seconds, after which the pool grows no further
SECONDS = 2.0  # after which each further size gets one batch
# Another order of a sum may change a bit in only one row of fifty.
ROWS_TO_COMPARE, MOST_BATCHES = 256, 32


class InvarianceFault(Kind):
    BATCH = "depends on the batch"


class InvarianceCheck(CostlyCheck):
    name = "invariance"
    rule = "a row must get the same bits in any batch"
    options = {"grad": WITH_GRADIENTS}

    def suits(self, spec: Spec) -> bool:
        return bool(spec.batch_invariant)

    def run(self, trial: Trial, case: Case) -> None:
        if trial.random:
            raise Skip("the op is random", SkipKind.RANDOM)
        plan = _plan(trial.spec, case)
        if "grad" in case.options and not (plan["leaves"] and has_backward(trial)):
            raise Skip(NO_BACKWARD)
        scalars, trace = _scalars(trial.spec, case.call), Trace()

        def pool_of(count: int) -> Batches:
            return Batches(trial.inputs, trial.invoke, scalars=scalars, count=count, **plan)

        with trace.recording():
            trial.invoke(trial.inputs())
        if len(taken := _sizes_taken(pool_of, _candidates(trial, trace.constants))) < 2:
            raise Skip("the op takes no batch of another size", SkipKind.COULD_NOT_RUN)
        batches = pool_of(taken[-1])
        batches.find_axes(*taken[-2:])
        if not batches.result_axes:
            raise Skip("no result has a row for each row of the batch", SkipKind.COULD_NOT_RUN)
        whole = batches.results(torch.arange(batches.count))
        ends = busy_seconds() + SECONDS
        for size in reversed(taken):
            count = _batches_of(size) if busy_seconds() < ends else 1
            if difference := batches.difference(whole, size, count):
                raise Fault(InvarianceFault.BATCH, f"depends on the batch: {difference}", (taken[-2:], size))
        is_the_first = case.call == trial.spec.example and not case.options
        trial.notes += [f"Batches of up to {batches.count:,} rows gave the same bits."] * is_the_first

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        if failed.evidence is None:
            return "invoke(op, inputs())"
        (few, count), size = failed.evidence
        scalars = {rows: _scalars(script.spec, case.call)(rows) for rows in (few, count, size)}
        options = "".join(f", {name}={value!r}" for name, value in _plan(script.spec, case).items())
        return f"""\
forward = lambda given: invoke(op, given)
batches = {script.use(Batches)}(inputs, forward, scalars={scalars!r}.get, count={count}{options})
batches.find_axes({few}, {count})
difference = batches.difference(batches.results(torch.arange({count})), {size}, {count})
assert not difference, difference"""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        # The axes are those of the example. In float32, a sum in another order nearly always has other bits.
        first = spec.example or simplest_call(spec)
        wider = [with_dtype(spec, first, torch.float32)] if torch.float32 in spec.dtypes[1:] else []
        alike = [call for call in calls if _has_the_rows_of(spec, first, call)]
        for call in [first, *wider, *spec.more_examples, *largest_plain_calls(alike)[:1]] if calls else ():
            if _has_the_rows_of(spec, first, call):
                yield from (Case(self.name, (call,), options) for options in ({}, {"grad": True}))

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(patience=5, builds=30.0)

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        """Shorter rows would differ more seldom."""
        return (case, failed) if failed.kind == InvarianceFault.BATCH else None


def _has_the_rows_of(spec: Spec, first: Call, call: Call) -> bool:
    """With the same ranks, and nothing broadcast along the batch."""
    given = {name: call.tensors[name].shape for name in spec.batch_invariant if name in call.tensors}
    if not given or any(
        len(shape) != len(first.tensors.get(name, call.tensors[name]).shape) for name, shape in given.items()
    ):
        return False
    return len({shape[spec.batch_invariant[name]] for name, shape in given.items()}) == 1 and all(
        map(all, given.values())
    )


def _plan(spec: Spec, case: Case) -> dict[str, Any]:
    tensors = case.call.tensors
    axes = {name: axis for name, axis in spec.batch_invariant.items() if name in tensors}
    free = [name for name in axes if inexact(tensors[name].dtype) and not spec.tensors[name].pattern]
    leaves = [name for name in differentiable(spec, case.call) if name in axes and "grad" in case.options]
    return {"axes": axes, "free": free, "mutated": spec.mutated, "leaves": leaves}


def _scalars(spec: Spec, call: Call) -> Callable[[int], dict[str, Any]]:
    name, axis = next(each for each in spec.batch_invariant.items() if each[0] in call.tensors)
    param = spec.tensors[name]
    sizes = [size.name for size in param.dims[param.present_dims(call.sizes)[axis]].sizes]
    formulas = {name: each for name, each in spec.params.items() if isinstance(each, Formula)}
    return lambda rows: {
        name: each.value({**call.sizes, **dict.fromkeys(sizes[:1], rows)}) for name, each in formulas.items()
    }


def _candidates(trial: Trial, constants: set[int]) -> list[int]:
    """Each power of two, with a size beside it, and both sides of each number that the op names."""
    axes = _plan(trial.spec, Case("", (trial.call,)))["axes"]
    widest = max(trial.call.tensors[name].numel // trial.call.tensors[name].shape[axis] for name, axis in axes.items())
    most = min(max((MOST_ELEMENTS_ON_CPU if trial.device == "cpu" else MOST_ELEMENTS_ON_GPU) // widest, 16), MOST_ROWS)
    sizes = {2**power + extra for power in range(13) for extra in (0, 1)} | {most}
    sizes |= {constant + extra for constant in sorted(constants)[-8:] for extra in (-1, 0, 1)}
    return sorted(size for size in sizes if size <= most)


def _sizes_taken(pool_of: Callable[[int], Batches], candidates: Sequence[int]) -> list[int]:
    """What the op raises at some size is for the other checks."""
    taken, batches = [], pool_of(candidates[-1])
    for size in candidates:
        seconds = math.inf
        try:
            for _ in range(2):  # the first call may build a kernel
                start = busy_seconds()
                batches.forward(torch.arange(size))
                if (seconds := busy_seconds() - start) < SLOW_BATCH:
                    break
        except Exception as error:
            if Raised.of(error).is_device_error:
                raise
            continue
        taken.append(size)
        if seconds > SLOW_BATCH and len(taken) > 1:
            break
    return taken


def _batches_of(size: int) -> int:
    return min(-(-ROWS_TO_COMPARE // size), MOST_BATCHES)
