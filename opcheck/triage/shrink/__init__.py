"""Making a failing case small. Hypothesis shrinks its calls, sizes, layouts, dtypes and scalars. Then values go."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from opcheck.case import Case
from opcheck.checks.base import Check
from opcheck.model.spec import Spec
from opcheck.triage.shrink.lowering import lower
from opcheck.triage.shrink.simplifications import rounds
from opcheck.triage.shrink.state import OutOfAttempts, Shrinking
from opcheck.triage.shrink.values import simplify_values

__all__ = ["OutOfAttempts", "shrink"]


def shrink(spec: Spec, check: Check, case: Case, fails: Callable[[Case], bool]) -> Case:
    """The smallest case that was reached for which `fails` holds. It may raise `OutOfAttempts` to stop there."""
    shrinking = Shrinking(spec, check, case, fails)
    with contextlib.suppress(OutOfAttempts):
        _shrink_structure(shrinking)
        simplify_values(shrinking)
        _shrink_structure(shrinking)  # simpler values may fail at a smaller size
    return shrinking.case


def _shrink_structure(shrinking: Shrinking) -> None:
    before = None
    while shrinking.case != before:  # one change can make room for another, as a layout does for a size
        before = shrinking.case
        for choices in rounds(shrinking):
            lower(shrinking, choices)
