"""dense: the op, run eagerly, against the reference in float64."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcheck.case import Case
from opcheck.checks.base import Check, Outside, Skip, always
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed, Raised

if TYPE_CHECKING:
    from opcheck.source.script import Script


def run(trial: Trial, case: Case) -> None:
    if trial.spec.reference is None:
        raise Skip("there is no reference")
    if trial.spec.stock:
        _leave_out_what_torch_refuses(trial)
    trial.require_right(trial.eager)


def _leave_out_what_torch_refuses(trial: Trial) -> None:
    try:
        trial.eager_plain  # noqa: B018
    except Exception as error:
        if Raised.of(error).by_torch:
            raise Outside("torch refuses the input") from error


def repro(script: Script, case: Case, failed: Failed) -> str:
    return f"got = run(op, inputs())\n{script.assertion(failed)}"


CHECK = Check("dense", run, repro, on_each=always, group="result")
