"""What the checks share that run a call forward, and also backward."""

from __future__ import annotations

from opcheck.case import Case
from opcheck.checks.base import Option
from opcheck.source.script import Script
from opcheck.trial.backward import gradients_of
from opcheck.trial.trial import differentiable

WITH_GRADIENTS = Option("gradients are taken")


def run_source(script: Script, case: Case, op: str = "op") -> str:
    """An expression for a repro script: the op's results, or its gradients if the case takes them."""
    if "grad" not in case.options:
        return f"run({op}, inputs())"
    leaves = differentiable(script.spec, case.call)
    return f"{script.use(gradients_of)}(lambda given: invoke({op}, given), inputs(), {leaves!r})"
