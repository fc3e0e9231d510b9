"""leak: memory must not keep growing as the same call is repeated."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Check, Effort, Fault, Skip, most_varied
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed
from opcheck.spec import Spec

if TYPE_CHECKING:
    from opcheck.source.script import Script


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
    start, total, before = time.process_time(), 1, memory_in_use()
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
        if calls >= 32 and (time.process_time() - start) / total > 0.005:
            if small:
                raise Skip("the op is too slow to tell a small leak from a cache")
            break
        before = after
    name = next(iter(least))
    raise Fault(
        "growth", f"leaks memory: the {name} grow by {growth[name]:.0f} with each call, still after {total} calls"
    )


def run(trial: Trial, case: Case) -> None:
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
        raise Skip("the op does not take inputs that require grad") from error
    require_no_growth(call)


def afterwards(spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
    small = [call for call in calls if all(0 < tensor.numel <= 4096 for tensor in call.tensors.values())] or calls
    yield from (Case("leak", (call,), options) for call in small[:1] for options in ({}, {"grad": True}))
    yield from (Case("leak", (call,)) for call in itertools.islice(most_varied(spec, small), effort.examples // 20))


def repro(script: Script, case: Case, failed: Failed) -> str:
    leaves = Trial(script.spec, case.call, "").differentiable if "grad" in case.options else []
    return f"""\
def call():
    given = inputs()
    for name in {leaves!r}:
        given[name].requires_grad_()
    invoke(op, given)

{script.use(require_no_growth)}(call)"""


CHECK = Check("leak", run, repro, afterwards=afterwards)
