"""A check that a user wrote as one function."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from opcheck.case import Case
from opcheck.checks.base import Check
from opcheck.model.endings import Fault, Skip
from opcheck.model.kinds import Kind, SkipKind
from opcheck.model.outcome import Failed
from opcheck.model.raised import Raised, last_user_frame
from opcheck.source import lookup
from opcheck.source.objects import Module
from opcheck.source.script import Script
from opcheck.trial.trial import Trial


class DefinedFault(Kind):
    ASSERTION = "assertion"


@dataclass(frozen=True)
class PublicTrial:
    """What a user's check is given: one call of the op. Repro scripts make the same object."""

    op: Callable[..., Any]
    reference: Callable[..., Any] | None
    device: str
    arguments: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]  # new args and kwargs, with their real strides


class DefinedCheck(Check):
    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.name = function.__name__

    def run(self, trial: Trial, case: Case) -> None:
        spec = trial.spec
        public = PublicTrial(spec.op, spec.reference, trial.device, lambda: spec.arguments(trial.inputs()))
        errors: tuple[type[BaseException], ...] = (Exception, *_failed_assertions())
        try:
            returned = self.function(public)
        except Skip:
            raise
        except errors as error:
            raised = Raised.of(error)
            if raised.is_device_error:
                raise
            if _op_raises(trial):
                raise Skip("the op raises on this call", SkipKind.BLOCKED) from error
            if isinstance(error, _failed_assertions()):
                raise Fault(DefinedFault.ASSERTION, f"fails {self.name}: {_complaint(error)}") from None
            # The op works on this call, so it must not be blamed for what may be a mistake in the check.
            reason = f"the check itself raises {type(error).__name__} at {raised.where}"
            raise Skip(reason, SkipKind.COULD_NOT_RUN) from error
        if returned is not None:  # `return False` must not pass
            raise Skip("the check returns a value, where it should assert", SkipKind.COULD_NOT_RUN)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        # The function's text is copied, since importing its module would import opcheck.
        function = script.module.copy_or_placeholder(self.function)
        uses_reference = script.spec.reference and "reference" in lookup.names_in(self.function.__code__)
        reference = script.module.or_placeholder(script.spec.reference) if uses_reference else None
        trial = f"{script.use(PublicTrial)}(op, {reference}, {script.device!r}, lambda: arguments(inputs()))"
        return f"trial = {trial}\n{function}(trial)"

    def source(self) -> str:
        """A Python file that defines the check again, for `replay`."""
        module = Module(movable=True)
        place = lookup.global_name(self.function)
        if place and lookup.is_importable(place[0]):
            function = module.or_placeholder(self.function)  # so that `replay` sees later edits to it
        else:
            function = module.copy_or_placeholder(self.function)
        module.imports["import opcheck"] = None
        return "\n\n".join(filter(None, [module.head(), module.support(), f"opcheck.define_check({function})\n"]))


def _failed_assertions() -> tuple[type[BaseException], ...]:
    """`pytest.fail` and `pytest.raises` have an exception of their own."""
    pytest = sys.modules.get("pytest")
    return (AssertionError, pytest.fail.Exception) if pytest else (AssertionError,)


def _op_raises(trial: Trial) -> bool:
    """`dense` and `layout` report that, and a second finding would be noise."""
    try:
        trial.output  # noqa: B018
    except Exception:
        return True
    return False


def _complaint(error: BaseException) -> str:
    frame = last_user_frame(error)
    message = Raised.of(error).text.partition(": ")[2]
    return message or (frame and frame.line) or "an assertion does not hold"
