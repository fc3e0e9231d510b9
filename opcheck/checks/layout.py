"""layout: the same values, laid out otherwise in memory, must give the same result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcheck.case import Case
from opcheck.checks.base import Check, Skip, always
from opcheck.checks.trial import Trial
from opcheck.outcome import Failed
from opcheck.strategies.edits import with_plain_layouts

if TYPE_CHECKING:
    from opcheck.source.script import Script

NOTHING_TO_VARY = "every input is contiguous"


def run(trial: Trial, case: Case) -> None:
    if trial.plain == trial.call:
        raise Skip(NOTHING_TO_VARY)
    try:
        expected = trial.eager_plain
    except Exception as error:
        raise Skip("the op raises on contiguous copies too") from error
    trial.require_same(trial.eager, expected, " as on contiguous copies")


def repro(script: Script, case: Case, failed: Failed) -> str:
    contiguous = script.inputs("contiguous_inputs", with_plain_layouts(script.spec, case.call))
    return f"expected = run(op, {contiguous}())\ngot = run(op, inputs())\n{script.assertion(failed, 'expected')}"


CHECK = Check("layout", run, repro, on_each=always, group="result")
