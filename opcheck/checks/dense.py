"""dense: the op, run eagerly, against the reference in float64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from opcheck.case import Case
from opcheck.checks.base import Check, Fault, Outside, Skip, always
from opcheck.checks.tolerance import Results
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed, Raised

if TYPE_CHECKING:
    from opcheck.source.script import Script

_HALVES = torch.float16, torch.bfloat16


def run(trial: Trial, case: Case) -> None:
    if trial.spec.reference is None:
        raise Skip("there is no reference")
    if trial.spec.stock:
        _leave_out_what_torch_refuses(trial)
    judge(trial, trial.eager)


def _leave_out_what_torch_refuses(trial: Trial) -> None:
    try:
        trial.eager_plain  # noqa: B018
    except Exception as error:
        if Raised.of(error).by_torch:
            raise Outside("torch refuses the input") from error


def judge(trial: Trial, got: Results) -> None:
    try:
        trial.require_right(got)
    except Fault:
        halves = any(tensor.dtype in _HALVES for tensor in trial.call.tensors.values())
        if trial.spec.stock and halves and _right_in_float32(trial):
            raise Skip("torch rounds to half precision along the way") from None
        raise


def _right_in_float32(trial: Trial) -> bool:
    halves = {name: tensor for name, tensor in trial.call.tensors.items() if tensor.dtype in _HALVES}
    call = trial.call.with_inputs({name: t.with_values(t.tensor().float()) for name, t in halves.items()})
    wider = Trial(trial.spec, call, trial.device)
    try:
        wider.require_right(wider.eager)
    except Exception:
        return False
    return True


def repro(script: Script, case: Case, failed: Failed) -> str:
    return f"got = run(op, inputs())\n{script.assertion(failed)}"


CHECK = Check("dense", run, repro, on_each=always, group="result")
