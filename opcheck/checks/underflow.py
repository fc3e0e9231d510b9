"""underflow: the backward of a tiny incoming gradient.

A loss is a mean over many tokens, and training in bfloat16 or float32 does not scale it up. So a backward that takes
a step in float16 gives zeros there, while it is right on the gradients of about 1 that tests use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import FORWARD, CostlyCheck, Effort, Option
from opcheck.checks.selection import typical_calls
from opcheck.checks.transforms import under_autocast
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.support.tensors import tensors_in, widen
from opcheck.trial.backward import gradients
from opcheck.trial.gradient_oracle import usual_gradients
from opcheck.trial.trial import Trial, differentiable

TINY = 2.0**-24  # a power of two, which changes no rounding
LOST_SHARE = 0.1  # of a gradient's norm


class UnderflowFault(Kind):
    UNDERFLOW = "underflow"


class UnderflowCheck(CostlyCheck):
    name = "underflow"
    rule = "the gradients must scale with the incoming one, which a mean over many tokens makes tiny"
    blocked_by = (*FORWARD, "schema", "modes", "grad", "state")
    options = {"autocast": Option("it runs under autocast to bfloat16")}

    def suits(self, spec: Spec) -> bool:
        return bool(spec.reference) and not spec.stock

    def run(self, trial: Trial, case: Case) -> None:
        if not _has_the_range(trial.call) or trial.spec.autocast == torch.float16:
            raise Skip("training in float16 scales its loss up")
        usual_gradients(trial)
        if not all(map(_has_room, tensors_in(trial.output).values())):
            raise Skip("a result's gradient would be in float16, or in 8 bits")

        def loss_in(forward: Callable[[dict[str, Any]], Any]) -> str | None:
            function = under_autocast(forward, trial.device) if "autocast" in case.options else forward
            return loss_to_underflow(function, trial.inputs, trial.differentiable)

        try:
            lost = loss_in(trial.invoke)
            is_meant = lost and loss_in(trial.invoke_reference)
        except Exception as error:
            raise Skip("the op or the reference has no backward there") from error
        if is_meant:
            raise Skip("the reference's gradients do not scale either")
        if lost:
            raise Fault(UnderflowFault.UNDERFLOW, f"{lost}\nLook for a step of the backward that is in float16.")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        forward = "lambda given: invoke(op, given)"
        if "autocast" in case.options:
            forward = f"{script.use(under_autocast)}({forward}, {script.device!r})"
        leaves = differentiable(script.spec, case.call)
        return f"lost = {script.use(loss_to_underflow)}({forward}, inputs, {leaves!r})\nassert not lost, lost"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if effort.quick:
            raise Skip("the effort is quick")
        for call in typical_calls(spec, [*filter(_has_the_range, calls)] or calls, 0)[-1:]:
            yield Case(self.name, (call,))
            yield Case(self.name, (call,), {"autocast": True})


def _has_the_range(call: Call) -> bool:
    return all(map(_has_room, call.tensors.values()))


def _has_room(tensor: Any) -> bool:
    return not tensor.dtype.is_floating_point or torch.finfo(tensor.dtype).tiny < TINY**2


def loss_to_underflow(
    forward: Callable[[dict[str, Any]], Any], inputs: Callable[[], dict[str, Any]], leaves: Sequence[str]
) -> str | None:
    """Two runs on the usual incoming gradient show how much the gradients vary."""

    def run(scale: float) -> dict[str, torch.Tensor]:
        found = gradients(forward, inputs(), leaves, change=lambda incoming: incoming * scale)[0]
        return {name: widen(gradient) / scale for name, gradient in found.items()}

    usual, tiny = run(1), run(TINY)
    for name, gradient in usual.items():
        size, off = float(gradient.norm()), float((tiny[name] - gradient).norm())
        if off > LOST_SHARE * size > 0 and off > 10 * float((run(1)[name] - gradient).norm()):
            what = f"{off / size:.0%} off" if tiny[name].any() else "all zeros"
            return f"the {name} is {what} when the incoming gradient is about {TINY:.0e}, and right when it is about 1"
    return None
