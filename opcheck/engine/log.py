"""The debug log of a search: why each call was drawn, and what came of it."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from opcheck.case import Call
from opcheck.model.outcome import Failed, Outcome, Skipped
from opcheck.workers.steps import Cases

_LOGGER = logging.getLogger("opcheck")


def ran(why: str, step: Cases, outcomes: Sequence[Outcome]) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        lines = [f"  {case.check}: {_said(outcome)}" for case, outcome in zip(step.cases, outcomes)]
        _LOGGER.debug("%s: %s\n%s", why, "; ".join(step.call.lines()), "\n".join(lines))


def asked(question: str, call: Call, answers: Sequence[object]) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        _LOGGER.debug("inference, %s: %s\n  answer: %.200s", question, "; ".join(call.lines()), answers)


def dropped(why: str, call: Call) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        _LOGGER.debug("not run, since %s: %s", why, "; ".join(call.lines()))


def _said(outcome: Outcome) -> str:
    if isinstance(outcome, Failed):
        return f"FAILED: {outcome.message}"
    return f"skipped: {outcome.reason}" if isinstance(outcome, Skipped) else "passed"
