"""leak: memory must not keep growing as the same call is repeated."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Cost, CostlyCheck, Effort, Needs, Option
from opcheck.checks.selection import example_apart, most_varied
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.clock import busy_seconds
from opcheck.trial.gradient_oracle import TAKES_NO_LEAVES
from opcheck.trial.trial import Trial, differentiable

SMALL_CALL = 4096  # elements of a tensor; a case repeats its call up to 1,200 times
EXAMPLES_FOR_EACH_CASE = 20


class LeakFault(Kind):
    GROWTH = "growth"


class LeakCheck(CostlyCheck):
    name = "leak"
    rule = "memory must not keep growing as a call is repeated"
    options = {"grad": Option("inputs require grad")}

    def run(self, trial: Trial, case: Case) -> None:
        leaves = trial.differentiable if "grad" in case.options else []
        if "grad" in case.options and not leaves:
            raise Skip("no input is differentiable")

        def call() -> None:
            inputs = trial.inputs()
            for name in leaves:
                inputs[name].requires_grad_()
            trial.invoke(inputs)

        try:
            call()
        except Exception as error:
            raise Skip(TAKES_NO_LEAVES) from error
        require_no_growth(call)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        leaves = differentiable(script.spec, case.call) if "grad" in case.options else []
        return f"""\
def call():
    given = inputs()
    for name in {leaves!r}:
        given[name].requires_grad_()
    invoke(op, given)

{script.use(require_no_growth)}(call)"""

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        example, calls = example_apart(spec, calls)
        for call in example:
            yield Case(self.name, (call,))
        small = [call for call in calls if all(0 < t.numel <= SMALL_CALL for t in call.tensors.values())] or calls
        for call in small[:1]:
            yield Case(self.name, (call,))
            yield Case(self.name, (call,), {"grad": True})
        for call in itertools.islice(most_varied(spec, small), effort.examples // EXAMPLES_FOR_EACH_CASE):
            yield Case(self.name, (call,))

    def needs(self, spec: Spec, case: Case) -> Needs:
        # A case that leaks sits out every round, while one that does not stops after the first.
        return Needs(patience=5, shrinking=Cost(if_it_fails=150))


@functools.cache
def heap_meter() -> Callable[[], int]:
    """Bytes that glibc has handed out, which covers C++ and NumPy. Elsewhere it reads 0."""

    class Usage(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        return lambda: 0
    mallinfo.restype = Usage
    return lambda: (lambda fields: fields[4] + fields[7])(mallinfo().fields)  # mapped, and in arenas


def memory_in_use() -> dict[str, int]:
    gc.collect()
    return {
        "tensors": sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects()),
        "bytes on the GPU": torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
        "bytes on the heap": heap_meter()(),
    }


def require_no_growth(call: Callable[[], Any]) -> None:
    """Growth must go on in every round, since a cache that is built once, or has a limit, stops growing."""
    least = {"tensors": 0.25, "bytes on the GPU": 64, "bytes on the heap": 128}  # for each call
    call()
    gc.freeze()  # scanning everything that torch has loaded would take most of the time
    start, total, before = busy_seconds(), 1, memory_in_use()
    for calls in (4, 8, 32, 256, 768, 128):
        for _ in range(calls):
            call()
        after, total = memory_in_use(), total + calls
        growth = {name: (after[name] - before[name]) / calls for name in least}
        least = {name: limit for name, limit in least.items() if growth[name] >= limit}
        if not least:
            return
        # A slow op is not made to sit out every round, unless its growth is small enough to be a warming cache.
        small = [*least] == ["bytes on the heap"] and growth["bytes on the heap"] < 2**14
        if calls >= 32 and (busy_seconds() - start) / total > 0.005:
            if small:
                raise Skip("the op is too slow to tell a small leak from a cache")
            break
        before = after
    name = next(iter(least))
    raise Fault(
        LeakFault.GROWTH,
        f"leaks memory: the {name} grow by {growth[name]:.0f} with each call, still after {total} calls",
    )
