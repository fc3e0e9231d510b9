"""An assert on the device, in an op that has no Python of its own. That op has handed nothing on, so it is a refusal.

Unlike other refusals it ends the worker. So what it needs is found once, and later calls keep clear of exactly that.
"""

from __future__ import annotations

import inspect

from opcheck.case import Case
from opcheck.checks.base import Check
from opcheck.compat import is_custom, overloads
from opcheck.model.findings import Limit, Run
from opcheck.model.outcome import Failed, Skipped
from opcheck.model.raised import Origin
from opcheck.model.spec import Spec
from opcheck.triage.changes import changes
from opcheck.triage.conditions import conditions_of
from opcheck.workers.execute import Executor

MOST_INQUIRIES = 4  # later asserts are only counted
REFUSED_ON_THE_DEVICE = Skipped("a kernel refuses the call with an assert, which is a limit")


class DeviceAsserts:
    def __init__(self, run: Run, spec: Spec) -> None:
        self.run = run
        is_compiled = inspect.isbuiltin(spec.op) or any(not is_custom(each) for each in overloads(spec.op))
        self._may_refuse = spec.inferred and is_compiled
        self._known: list[list[str]] = []  # the conditions of each, the one that says most first

    def is_refusal(self, case: Case, failed: Failed, executor: Executor) -> bool:
        """A new one is added to the run's limits. An assert that needs nothing in particular is a fault."""
        spec, raised = executor.subject.spec, failed.raised
        if not (self._may_refuse and raised and raised.origin is Origin.DEVICE) or case.call in spec.examples:
            return False
        present = list(changes(spec, executor.subject.check(case.check).options, case))
        if self._met_by({change.phrase for change in present}):  # the driver may report the same assert in other words
            return True
        if not raised.is_device_assert or len(self._known) >= MOST_INQUIRIES:
            return raised.is_device_assert
        needed = sorted(conditions_of(spec, case, failed, present, executor.run), key=lambda change: change.priority)
        if needed:
            self._known.append(phrases := [change.phrase for change in needed])
            seen = {needed[0].argument: " and ".join(phrases)}
            self.run.add_limit(Limit.of_refusal(self.run.op, case.check, raised, str(needed[0].family), seen))
        return bool(needed)

    def avoided(self, spec: Spec, check: Check, case: Case) -> Case:
        present = {change.phrase: change for change in changes(spec, check.options, case)} if self._known else {}
        for phrases in self._met_by({*present}):
            case = present[phrases[0]].undo(case)
        return case

    def _met_by(self, present: set[str]) -> list[list[str]]:
        return [phrases for phrases in self._known if present.issuperset(phrases)]
