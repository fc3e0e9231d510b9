"""Trying a piece of advice before it is given."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from opcheck.case import Case
from opcheck.checks.advice import Advice
from opcheck.errors import UsageError
from opcheck.inputs.corners import corners
from opcheck.inputs.edits import admits, refilled
from opcheck.model.outcome import Failed, Imprecise, Mismatch
from opcheck.workers.execute import Executor

CALLS = 80  # about as many corner calls as the next run will make


def works(advice: Advice, cases: Sequence[Case], failed: Failed, executor: Executor) -> bool:
    """Whether a failure is gone with the advice: from the cases that showed it, and from the spec's corners."""
    try:
        spec = advice.change.applied(executor.subject.spec)
    except UsageError:  # it contradicts the spec's own limits
        return False
    # Shrinking may have left values on which an error looks smaller than it is.
    shown = [*cases, *(case.with_calls(*(refilled(spec, call) for call in case.calls)) for case in cases)]
    shown = [case for case in shown if all(admits(spec, call) for call in case.calls)]
    others = (cases[0].with_calls(call) for call in itertools.islice(corners(spec, 0), CALLS))
    for case in itertools.chain(shown, others):
        outcome = executor.run(case, advice.change)
        if isinstance(outcome, Failed) and (outcome.fatal or _is_alike(outcome, failed)):
            return False
    return True


def _is_alike(one: Failed, other: Failed) -> bool:
    if isinstance(other.evidence, Imprecise):  # a looser tolerance must leave no wrong value at all
        return isinstance(one.evidence, Mismatch)
    return one.kind == other.kind and (not one.raised or not other.raised or one.raised.where == other.raised.where)
