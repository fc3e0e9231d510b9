"""state: a result must depend on this call's arguments alone, and must outlast the next call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import CostlyCheck, Effort, Needs, Option
from opcheck.checks.dense import judge
from opcheck.checks.memory import GUARD
from opcheck.checks.selection import example_apart, has_moderate_values, most_varied
from opcheck.inputs.edits import refilled, resized, with_dtype, with_simplest_layouts
from opcheck.inputs.sizes import fitted, odd_sizes
from opcheck.model.endings import MAY_BE_RANDOM, Fault, Outside, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import bits, is_plain, parts, tensors_in
from opcheck.trial.comparison import require_same
from opcheck.trial.trial import Trial, differentiable

# How many drawn examples pay for one case of each sort.
EXAMPLES_FOR_EACH_REPEAT = 20
EXAMPLES_FOR_EACH_PAIR = 5
EXAMPLES_FOR_EACH_SET_OF_PAIRS = 150


class StateFault(Kind):
    OVERWRITTEN = "overwritten"
    INFERENCE = "inference"


class StateCheck(CostlyCheck):
    name = "state"
    rule = "a result must not depend on earlier calls, nor be changed by later ones"
    options = {
        "in_place": Option("the same tensors get their new values in place"),
        "after_inference": Option("the first call was under inference_mode"),
        "outputs_only": Option(),  # look only for an earlier output being overwritten, which needs no baseline
    }

    def run(self, trial: Trial, case: Case) -> None:
        if "after_inference" in case.options:
            train_after_inference(trial.invoke, [trial.inputs(call) for call in case.calls], trial.differentiable)
        elif len(case.calls) > 1:
            _run_sequence(trial, case)
        else:
            first = trial.run(trial.inputs(trial.simplest_layouts, guard=GUARD))
            second = trial.run(trial.inputs(trial.simplest_layouts, guard=GUARD))
            try:
                require_same(trial, second, first, " as in the same call just before")
            except Fault as fault:
                fault.advice = MAY_BE_RANDOM
                raise

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        if len(case.calls) == 1 and "after_inference" not in case.options:
            return f"expected = run(op, inputs())\ngot = run(op, inputs())\n{script.assertion(failed, 'expected')}"
        calls = ", ".join(f"{name}()" for name in script.every_input(case))
        if "after_inference" in case.options:
            leaves = differentiable(script.spec, case.call)
            return f"{script.use(train_after_inference)}(lambda given: invoke(op, given), [{calls}], {leaves!r})"
        turn = f"{script.use(call_in_turn)}(lambda given: invoke(op, given), [{calls}], {'in_place' in case.options})"
        return f"output, given = {turn}\ngot = outcome(output, given)\n{script.assertion(failed)}"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        example, calls = example_apart(spec, calls)
        calls = [call for call in calls if has_moderate_values(call)] or example
        if not calls:
            return
        first = calls[0]
        for call in [*example, *calls[: 1 + effort.examples // EXAMPLES_FOR_EACH_REPEAT]]:
            yield Case(self.name, (call,))
        if spec.reference:  # scratch memory that outlives a call shows only if what it holds survives a product with 0
            for call in (resized(spec, first, fitted(spec, odd_sizes(spec))), first):
                yield Case(self.name, (_with_nan(spec, _larger(spec, call)), call))
        # A cache or a shared buffer may serve one path only, such as a single row, so one cheap pair meets many calls.
        varied = itertools.islice(most_varied(spec, calls), effort.examples // EXAMPLES_FOR_EACH_PAIR)
        for index, call in enumerate(varied):
            options = {} if spec.reference else {"outputs_only": True}
            yield Case(self.name, (refilled(spec, call, seed=5), call), options)
            if spec.reference and index % 2 == 0:
                contiguous = with_simplest_layouts(spec, call)
                yield Case(self.name, (refilled(spec, contiguous, seed=5), contiguous), {"in_place": True})
        if differentiable(spec, first):
            yield Case(self.name, (first, first), {"after_inference": True})
        others = itertools.islice(most_varied(spec, calls[1:]), effort.examples // EXAMPLES_FOR_EACH_SET_OF_PAIRS)
        for call in (first, *others):
            yield from _confusable_pairs(spec, call)

    def needs(self, spec: Spec, case: Case) -> Needs:
        # Without a reference, only a process that has run nothing else shows what the last call should give.
        baseline = len(case.calls) > 1 and spec.reference is None and "outputs_only" not in case.options
        return Needs(fresh_worker="after_inference" in case.options, fresh_worker_to_shrink=True, baseline=baseline)


def _run_sequence(trial: Trial, case: Case) -> None:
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
    elif trial.baseline is not None:
        require_same(trial, got, trial.baseline, " as in a fresh process")


def _larger(spec: Spec, call: Call) -> Call:
    sizes = {name: size and spec.sizes[name].nearest(2 * size + 1) for name, size in call.sizes.items()}
    return resized(spec, call, fitted(spec, sizes))


def _with_nan(spec: Spec, call: Call) -> Call:
    """With NaN all over each tensor that may hold any."""
    changes = {}
    for name, tensor in call.tensors.items():
        param = spec.tensors[name]
        is_free = "nan" in param.values and not param.pattern and param.low is None and param.high is None
        if is_free and tensor.dtype.is_floating_point:
            changes[name] = tensor.with_values(torch.full(tensor.tensor().shape, math.nan).to(tensor.dtype))
    return call.with_inputs(changes)


def _confusable_pairs(spec: Spec, call: Call) -> Iterator[Case]:
    """Pairs of calls that a cache with too small a key would take for the same."""
    call = with_simplest_layouts(spec, call)
    other = refilled(spec, call, seed=5)
    larger = _larger(spec, other)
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
            raise Fault(StateFault.OVERWRITTEN, f"a later call overwrites the {name} of call {number}")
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
            message = "keeps a tensor from inference_mode, which autograd later refuses"
            raise Fault(StateFault.INFERENCE, message) from error
        raise Skip("the op raises under inference_mode or on inputs that require grad") from error
