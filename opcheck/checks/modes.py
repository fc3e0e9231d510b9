"""modes: the result must not depend on whether autograd is recording."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Call, Case
from opcheck.checks.base import Check, Options, Skip
from opcheck.checks.trial import Trial
from opcheck.compat import lacks_backward
from opcheck.outcome import Failed

if TYPE_CHECKING:
    from opcheck.source.script import Script

MODES = {
    "grad": "with inputs that require grad",
    "no_grad": "under no_grad",
    "inference_mode": "under inference_mode",
    "inference_tensors": "on tensors made under inference_mode",
}


def run_in_mode(
    mode: str, op: Callable[..., Any], inputs: Callable[[], Any], run: Callable[..., Any], leaves: Sequence[str]
) -> Any:
    """Arguments are made outside the mode, as weights are, except for "inference_tensors"."""

    def op_in_mode(*args: Any, **kwargs: Any) -> Any:
        with {"grad": torch.enable_grad, "no_grad": torch.no_grad}.get(mode, torch.inference_mode)():
            return op(*args, **kwargs)

    with torch.inference_mode(mode == "inference_tensors"):
        given = inputs()
        for name in leaves if mode in ("grad", "no_grad") else ():
            given[name].requires_grad_()
        return run(op_in_mode, given)


def run(trial: Trial, case: Case) -> None:
    mode = str(case.options.get("mode", "grad"))
    try:
        got = run_in_mode(
            mode, trial.spec.op, trial.inputs, lambda op, given: trial.run(given, op), trial.differentiable
        )
    except Exception as error:
        if mode in ("grad", "no_grad") and (lacks_backward(error) or "a leaf Variable" in str(error)):
            raise Skip("the op does not take inputs that require grad") from error
        if _reference_raises(trial, mode):
            raise Skip(f"the reference raises {MODES[mode]} too") from error
        error.add_note(MODES[mode])
        raise
    trial.require_same(got, trial.eager, f" as by default; this run was {MODES[mode]}")


def _reference_raises(trial: Trial, mode: str) -> bool:
    """Torch itself refuses some things in a mode, such as transposing a CSR tensor under inference_mode."""
    if trial.spec.reference is None or not mode.startswith("inference"):
        return False
    try:
        run_in_mode(mode, trial.invoke_reference, trial.inputs, operator.call, ())
    except Exception:
        return True
    return False


def on_each(index: int, call: Call) -> Options:
    return {"mode": [*MODES][index % len(MODES)]} if index % len(MODES) else {}


def repro(script: Script, case: Case, failed: Failed) -> str:
    mode, leaves = case.options.get("mode", "grad"), Trial(script.spec, case.call, "").differentiable
    return (
        f"expected = run(op, inputs())\ngot = {script.use(run_in_mode)}({mode!r}, op, inputs, run, {leaves!r})\n"
        + script.assertion(failed, "expected")
    )


CHECK = Check("modes", run, repro, needs=("dense", "layout", "memory", "schema"), on_each=on_each)
