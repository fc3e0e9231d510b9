"""state: a result must depend on this call's arguments alone, and must outlast the next call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Check, Effort, Fault, Outside, Skip, is_tame, most_varied
from opcheck.checks.dense import judge
from opcheck.checks.memory import GUARD
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed
from opcheck.spec import Spec
from opcheck.strategies.edits import refilled, resized, with_dtype, with_plain_layouts
from opcheck.strategies.sizes import fitted
from opcheck.tensors import bits, is_plain, parts, tensors_in

if TYPE_CHECKING:
    from opcheck.source.script import Script


def call_in_turn(
    invoke: Callable[[dict[str, Any]], Any], calls: list[dict[str, Any]], in_place: bool
) -> tuple[Any, Any]:
    """The last call's output and inputs. With `in_place`, each call's values are copied into the last one's tensors."""
    kept, given = [], calls[0]
    for number, inputs in enumerate(calls, 1):
        for name, new in inputs.items():
            old = given[name]
            if in_place and isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old is not new:
                pairs = list(zip(parts(old), parts(new)))
                if all((a.shape, a.dtype, a.stride()) == (b.shape, b.dtype, b.stride()) for a, b in pairs):
                    if bits(old) != bits(new):
                        for target, source in pairs:
                            target.copy_(source)
                    inputs[name] = old
        given, output = inputs, invoke(inputs)
        if not in_place:  # there, a result that is a view of an input changes rightly
            kept += [(number, name, t, bits(t)) for name, t in tensors_in(output, "output").items() if is_plain(t)]
    for number, name, tensor, before in kept:
        if bits(tensor) != before:
            raise Fault("overwritten", f"a later call overwrites the {name} of call {number}")
    return output, given


def train_after_inference(invoke: Callable[[dict[str, Any]], Any], calls: list[Any], leaves: Sequence[str]) -> None:
    """A table that is first built under inference_mode, and then cached, breaks every later training step."""
    *earlier, last = calls
    try:
        with torch.inference_mode():
            for inputs in earlier:
                invoke(inputs)
        invoke(last | {name: last[name].requires_grad_() for name in leaves})
    except Exception as error:
        if "Inference tensors cannot be saved for backward" in str(error):
            raise Fault("inference", "keeps a tensor from inference_mode, which autograd later refuses") from error
        raise Skip("the op raises under inference_mode or on inputs that require grad") from error


def run(trial: Trial, case: Case) -> None:
    if "after_inference" in case.options:
        return train_after_inference(trial.invoke, [trial.inputs(call) for call in case.calls], trial.differentiable)
    if len(case.calls) == 1:
        first, second = (trial.run(trial.inputs(trial.plain, guard=GUARD)) for _ in range(2))
        trial.require_same(second, first, " as in the same call just before")
        return
    if trial.spec.reference:
        for call in case.calls[:-1]:
            Trial(trial.spec, call, trial.device).require_domain()
    calls = [trial.inputs(call) for call in case.calls]

    def invoke(inputs: dict[str, Any]) -> Any:
        try:
            return trial.invoke(inputs)
        except Exception as error:
            # Without a reference, only the op can say that an earlier call is outside the domain.
            if trial.spec.reference is None and inputs is not calls[-1]:
                raise Outside("the op raises") from error
            raise

    got = trial.results(*call_in_turn(invoke, calls, "in_place" in case.options))
    if trial.spec.reference:
        judge(trial, got)
    elif trial.fresh is not None:
        trial.require_same(got, trial.fresh, " as in a fresh process")


def _sequences(spec: Spec, call: Call) -> Iterator[Case]:
    """Pairs of calls that a cache with too small a key would take for the same."""
    call = with_plain_layouts(spec, call)
    other = refilled(spec, call, seed=5)
    larger = resized(
        spec,
        other,
        fitted(spec, {name: size and spec.sizes[name].nearest(2 * size + 1) for name, size in call.sizes.items()}),
    )
    yield Case("state", (other, call), {"in_place": True})
    yield Case("state", (larger, call))
    for name, param in spec.scalars.items():
        for choice in [choice for choice in param.choices if choice != call.inputs[name]][:2]:
            yield Case("state", (call, call.with_inputs({name: choice})))
    yield Case("state", (other, call))
    if spec.reference is None:  # each sequence then costs a process
        return
    yield Case("state", (call, larger))
    for name in call.tensors if len(call.tensors) > 1 else ():
        yield Case("state", (call.with_inputs({name: other.inputs[name]}), call), {"in_place": True})
    for dtype in spec.dtypes[1:3]:
        yield Case("state", (with_dtype(spec, other, dtype), call))


def afterwards(spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
    tame = [call for call in calls if is_tame(call)]
    starts = [*tame[:1], *itertools.islice(most_varied(spec, tame[1:]), effort.examples // 150)]
    yield from (Case("state", (call,)) for call in tame[: 1 + effort.examples // 20])
    # A cache or a shared buffer may serve one path only, such as a single row, so one cheap pair meets many calls.
    for index, call in enumerate(itertools.islice(most_varied(spec, tame), effort.examples // 5)):
        yield Case("state", (refilled(spec, call, seed=5), call), {} if spec.reference else {"outputs_only": True})
        if spec.reference and index % 2 == 0:
            plain = with_plain_layouts(spec, call)
            yield Case("state", (refilled(spec, plain, seed=5), plain), {"in_place": True})
    if tame and Trial(spec, tame[0], "").differentiable:
        yield Case("state", (tame[0], tame[0]), {"after_inference": True})
    for call in starts:
        yield from _sequences(spec, call)


def repro(script: Script, case: Case, failed: Failed) -> str:
    if len(case.calls) == 1 and "after_inference" not in case.options:
        return f"expected = run(op, inputs())\ngot = run(op, inputs())\n{script.assertion(failed, 'expected')}"
    calls = ", ".join(f"{name}()" for name in script.every_input(case))
    if "after_inference" in case.options:
        leaves = Trial(script.spec, case.call, "").differentiable
        return f"{script.use(train_after_inference)}(lambda given: invoke(op, given), [{calls}], {leaves!r})"
    turn = f"{script.use(call_in_turn)}(lambda given: invoke(op, given), [{calls}], {'in_place' in case.options})"
    return f"output, given = {turn}\ngot = outcome(output, given)\n{script.assertion(failed)}"


CHECK = Check("state", run, repro, afterwards=afterwards, group="result")
