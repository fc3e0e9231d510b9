"""What `scale`, `stream`, `graph` and `config` share. They run calls that passed in another way."""

from __future__ import annotations

from collections.abc import Sequence

from opcheck.case import Call, Case, Dense
from opcheck.checks.base import Cause, Check, Option, ResultCheck
from opcheck.checks.grad import GradCheck
from opcheck.inputs.edits import refilled
from opcheck.model.kinds import Family
from opcheck.model.spec import Spec

WITH_GRADIENTS = Option("gradients are taken")
NEEDS_A_GPU = "it needs a CUDA device"


class ProductionCheck(Check):
    """A case with the option "grad" is about the backward."""

    on_every_call = False

    def would_repeat(self, case: Case, causes: Sequence[Cause]) -> bool:
        return would_fail_anyway(case, causes)


def would_fail_anyway(case: Case, causes: Sequence[Cause]) -> bool:
    for cause in causes:
        in_the_backward = isinstance(cause.check, GradCheck) and "grad" in case.options
        if isinstance(cause.check, ResultCheck) or in_the_backward:
            if cause.is_on_every_call or Family.HISTORY in cause.families or cause.may_show_on(case.call):
                return True
    return False


def with_other_values(spec: Spec, call: Call, device: str, seed: int) -> Call:
    """With new values in the tensors that can be written to on the device, and that nothing else is made from."""
    other = refilled(spec, call, seed=seed)
    return call.with_inputs({name: other.inputs[name] for name in writable(spec, call, device)})


def to_restore(spec: Spec, call: Call, device: str) -> list[str]:
    """The inputs that get their values anew after a warm-up: those that are varied, and those that the op changes."""
    changed = [name for name in spec.mutated if isinstance(call.tensors.get(name), Dense)]
    return list(dict.fromkeys([*writable(spec, call, device), *changed]))


def writable(spec: Spec, call: Call, device: str) -> list[str]:
    return [
        name
        for name, param in spec.tensors.items()
        if name in call.tensors and name in spec.plain_tensors and (param.device or device) == device
    ]
