"""modes: the result must not depend on whether autograd is recording."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any

import torch

from opcheck.case import Case
from opcheck.checks.base import Check, Option, Options
from opcheck.compat import is_write_to_a_leaf, lacks_backward
from opcheck.model.endings import Skip
from opcheck.model.outcome import Failed
from opcheck.source.script import Script
from opcheck.trial.comparison import require_same
from opcheck.trial.gradient_oracle import TAKES_NO_LEAVES
from opcheck.trial.trial import Trial, differentiable


class Mode(StrEnum):
    """How autograd is set up for a call. Saved cases hold these values."""

    GRAD = "grad"
    NO_GRAD = "no_grad"
    INFERENCE_MODE = "inference_mode"
    INFERENCE_TENSORS = "inference_tensors"  # the arguments are made under inference_mode too

    @property
    def is_inference(self) -> bool:
        return self in (Mode.INFERENCE_MODE, Mode.INFERENCE_TENSORS)

    def entered(self) -> Any:
        if self.is_inference:
            return torch.inference_mode()
        return torch.enable_grad() if self is Mode.GRAD else torch.no_grad()


_PHRASES = {
    Mode.GRAD: "with inputs that require grad",
    Mode.NO_GRAD: "under no_grad",
    Mode.INFERENCE_MODE: "under inference_mode",
    Mode.INFERENCE_TENSORS: "on tensors made under inference_mode",
}


class ModesCheck(Check):
    name = "modes"
    rule = "the result must be the same with and without autograd recording"
    options = {"mode": Option("the mode is {}", tuple(mode.value for mode in Mode))}
    blocked_by = ("dense", "layout", "memory", "schema")

    def run(self, trial: Trial, case: Case) -> None:
        mode = _mode_of(case)
        try:
            got = run_in_mode(
                mode, trial.spec.op, trial.inputs, lambda op, given: trial.run(given, op), trial.differentiable
            )
        except Exception as error:
            if not mode.is_inference and (lacks_backward(error) or is_write_to_a_leaf(error)):
                raise Skip(TAKES_NO_LEAVES) from error
            if mode.is_inference and _reference_raises(trial, mode):
                raise Skip(f"the reference raises {_PHRASES[mode]} too") from error
            error.add_note(_PHRASES[mode])
            raise
        require_same(trial, got, trial.eager, f" as by default; this run was {_PHRASES[mode]}")

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        mode = f"{script.use(Mode)}.{_mode_of(case).name}"
        leaves = differentiable(script.spec, case.call)
        return f"""\
expected = run(op, inputs())
got = {script.use(run_in_mode)}({mode}, op, inputs, run, {leaves!r})
{script.assertion(failed, "expected")}"""

    def options_for(self, index: int) -> Options:
        mode = list(Mode)[index % len(Mode)]
        return {} if mode is Mode.GRAD else {"mode": mode.value}


def run_in_mode(
    mode: Mode, op: Callable[..., Any], inputs: Callable[[], Any], run: Callable[..., Any], leaves: Sequence[str]
) -> Any:
    """Arguments are made outside the mode, as weights are, except for `INFERENCE_TENSORS`."""

    def op_in_mode(*args: Any, **kwargs: Any) -> Any:
        with mode.entered():
            return op(*args, **kwargs)

    with torch.inference_mode(mode is Mode.INFERENCE_TENSORS):
        given = inputs()
        if not mode.is_inference:
            for name in leaves:
                given[name].requires_grad_()
        return run(op_in_mode, given)


def _mode_of(case: Case) -> Mode:
    return Mode(str(case.options.get("mode", Mode.GRAD)))


def _reference_raises(trial: Trial, mode: Mode) -> bool:
    """Torch itself refuses some things in a mode, such as transposing a CSR tensor under inference_mode."""
    if trial.spec.reference is None:
        return False
    try:
        run_in_mode(mode, trial.invoke_reference, trial.inputs, operator.call, ())
    except Exception:
        return True
    return False
