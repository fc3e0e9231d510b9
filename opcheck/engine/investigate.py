"""From a failure to a finding: reproduce it, name the right check, shrink it, and tell it from those already known."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from opcheck.case import Call, Case
from opcheck.checks import CHECKS, layout
from opcheck.engine.advice import advice
from opcheck.engine.execute import Executor, compiles
from opcheck.engine.shrink import OutOfAttempts, shrink
from opcheck.engine.triggers import Trigger, triggers
from opcheck.outcome import Failed, Outcome, Passed, Skipped
from opcheck.report import Finding
from opcheck.strategies.edits import with_plain_layouts
from opcheck.strategies.inputs import plain_call

MAX_INQUIRIES = 4  # for each check and kind of failure; later ones are only counted
UNCONFIRMED = Skipped("it failed once, but never again in a fresh process")
TOO_SLOW = Skipped("the op or the reference is too slow at this size")
# How torch refuses a write to an input that is expanded, requires grad, or was saved for a backward.
_REFUSED_WRITE = ("written-to tensor", "a leaf Variable", "modified by an inplace operation")
_TRACING = ("no fake", "graph break", "recompiles")


@dataclass
class Cause:
    finding: Finding
    triggers: list[Trigger]

    @property
    def families(self) -> set[str]:
        return {trigger.family for trigger in self.triggers}

    @property
    def signature(self) -> tuple[str, str]:
        return self.finding.check, self.finding.kind

    @property
    def exception(self) -> tuple[str, str] | None:
        """Where an exception came from and what it said, apart from the numbers in it."""
        raised = self.finding.failure.raised
        return (raised.where, re.sub(r"-?\d+", "", raised.text)) if raised else None

    def avoided(self, call: Call) -> Call:
        for trigger in self.triggers:
            # One trigger less is enough, and the others may be what another fault needs.
            if trigger.avoid and (changed := trigger.avoid(call)) != call:
                return changed
        return call

    def covers(self, other: Cause) -> bool:
        """Whether another failure is likely to have this cause."""
        group, other_group = _group(self.finding.check), _group(other.finding.check)
        shared = self.families & other.families
        if self.finding.kind == "mutation" and other.exception and any(s in other.exception[1] for s in _REFUSED_WRITE):
            return True
        if group != other_group:  # a wrong forward has a wrong gradient
            return (group, other_group) == ("result", "grad") and bool(shared)
        if shared - {"size"} or (self.exception and self.exception == other.exception):
            return True
        if not self.families and group == "result" and not other.finding.failure.fatal:
            return True  # it fails on anything
        return self.finding.kind == other.finding.kind and bool(shared or not self.families or not other.families)


class Investigator:
    def __init__(
        self, executor: Executor, device: str, checks: Sequence[str], found: Callable[[Finding], None]
    ) -> None:
        self.executor, self.spec, self.device, self.checks, self.found = executor, executor.spec, device, checks, found
        self.causes: list[Cause] = []
        self.pending: Finding | None = None  # what is being shrunk, to be kept if the user interrupts
        self._inquiries: Counter[tuple[str, str]] = Counter()
        self._unconfirmed: set[tuple[str, str]] = set()

    def investigate(
        self, case: Case, failed: Failed, history: Sequence[Call] = (), minimal: bool = False
    ) -> tuple[str, Outcome]:
        """Report a failure if its cause is new. Returns the check and the outcome that it counts as."""
        signature = case.check, failed.kind
        kin = [cause for cause in self.causes if _group(cause.finding.check) == _group(case.check)]
        if any(cause.signature == signature and not cause.triggers for cause in kin):
            return case.check, failed
        wrong_fake = any(cause.finding.check == "fake" for cause in self.causes)
        if compiles(case) and wrong_fake and failed.kind not in _TRACING:
            return case.check, failed  # the compiler has trusted that fake
        if failed.kind == "hang" and any(cause.finding.kind == "hang" for cause in self.causes):
            return case.check, failed
        if self._inquiries[signature] >= (1 if compiles(case) else MAX_INQUIRIES):
            return case.check, _not_confirmed(failed) if signature in self._unconfirmed and not self.causes else failed
        for known in kin:
            if (without := case.with_calls(*map(known.avoided, case.calls))) != case:
                if not isinstance(outcome := self.executor.run(without), Failed):
                    return case.check, failed
                case, failed, minimal = without, outcome, False
        self._inquiries[signature] += 1
        reproduced = self._reproduce(case, failed, history)
        if reproduced and len(reproduced[0].calls) > 1 and any("history" in cause.families for cause in kin):
            return "state", failed
        cause = self._cause(*reproduced, minimal) if reproduced else None
        self.pending = None
        if cause is None:
            self._unconfirmed.add(signature)
            return case.check, failed if kin else _not_confirmed(failed)
        if not any(known.covers(cause) for known in self.causes):
            self.causes.append(cause)
            self.found(cause.finding)
        return cause.finding.check, failed

    def distinct_causes(self) -> list[Cause]:
        """Without those that a cause found later explains, so that the order of the search does not show."""

        def explains(later: Cause, cause: Cause) -> bool:
            return _group(later.finding.check) != _group(cause.finding.check) and later.covers(cause)

        return [c for i, c in enumerate(self.causes, 1) if not any(explains(later, c) for later in self.causes[i:])]

    def _reproduce(self, case: Case, failed: Failed, history: Sequence[Call]) -> tuple[Case, Failed] | None:
        """The failure in a fresh process, under the check that says most about it."""
        if failed.kind == "hang":
            return case, failed  # one full wait, after shrinking, is enough to confirm it
        for candidate in self._more_specific(case, failed):
            outcome = self.executor.run_fresh(candidate)
            if isinstance(outcome, Failed) and (candidate.check == "dense" or not (outcome.fatal or outcome.raised)):
                return candidate, outcome
        candidates = [case] * (1 if compiles(case) else 3)  # a race needs more than one try
        if "state" in self.checks and history:
            candidates.insert(1, Case("state", (*history, case.call)))
        for candidate in candidates:
            if isinstance(outcome := self.executor.run_fresh(candidate), Failed):
                return candidate, outcome
        return None

    def _more_specific(self, case: Case, failed: Failed) -> Iterator[Case]:
        if case.check in ("dense", "layout"):
            names = ["sparse"] if failed.fatal or failed.raised else ["sparse", "memory", "state"]
        else:
            names = ["memory", "dense"] if case.check == "state" and not failed.fatal else []
        return (Case(name, (case.call,)) for name in names if name in self.checks)

    def _cause(self, case: Case, failed: Failed, minimal: bool) -> Cause | None:
        self.pending = Finding(self.spec, self.device, case, failed)
        if failed.kind == "recompiles":  # its sizes are small already, and it is their number that matters
            return Cause(replace(self.pending, families=frozenset()), [])
        isolate = case.check == "state"
        with self._runner(case, failed, isolate) as run:
            if not minimal:
                if not (smallest := self._smallest(case, failed, run, isolate)):
                    return None
                case, failed = smallest
            if case.check == "dense" and "layout" in self.checks:
                outcome = run(as_layout := Case("layout", case.calls))
                if isinstance(outcome, Failed) and isinstance(
                    run(case.with_calls(with_plain_layouts(self.spec, case.call))), Passed
                ):
                    case, failed = as_layout, outcome
            self.pending = Finding(self.spec, self.device, case, failed)

            def passes(candidate: Case) -> bool | None:
                outcome = run(candidate)
                if isinstance(outcome, Skipped):  # `layout` sits out once the layout is undone
                    return outcome.reason == layout.NOTHING_TO_VARY or None
                return isinstance(outcome, Passed)

            needed = triggers(self.spec, case, passes)
        finding = replace(
            self.pending,
            conditions=tuple(dict.fromkeys(trigger.phrase for trigger in needed)),
            families=frozenset(trigger.family for trigger in needed),
            advice=advice(self.spec, case, failed, needed),
        )
        return Cause(finding, needed)

    @contextlib.contextmanager
    def _runner(self, case: Case, failed: Failed, isolate: bool) -> Iterator[Callable[[Case], Outcome]]:
        with self.executor.fresh() as executor:
            if failed.kind == "hang":  # the result is confirmed with the full timeout
                short = max(1.0, executor.timeout / 10) + 2 * self._warm_up_seconds(case, executor)
                executor.timeout = min(executor.timeout, short)
            yield executor.run_fresh if isolate else executor.run

    def _warm_up_seconds(self, case: Case, executor: Executor) -> float:
        """Each hang costs a worker. The next may have kernels to build, which must not look like another hang."""
        executor.worker.start()
        start = time.monotonic()
        outcome = executor.run(case.with_calls(plain_call(self.spec)))
        return 0 if isinstance(outcome, Failed) else time.monotonic() - start

    def _smallest(
        self, case: Case, failed: Failed, run: Callable[[Case], Outcome], isolate: bool
    ) -> tuple[Case, Failed] | None:
        smallest = self._shrunk(case, failed, run, isolate)
        if smallest == case and failed.kind != "hang":
            return case, failed
        if isinstance(outcome := self.executor.run_fresh(smallest), Failed) and outcome.kind == failed.kind:
            return smallest, outcome
        if failed.kind == "hang":  # it ends on a smaller input, so it is only slow
            return None
        # Earlier attempts left something behind in their process, or the failure is not reliable at that size.
        if isolate or compiles(case):
            return case, failed
        return self._smallest(case, failed, self.executor.run_fresh, isolate=True)

    def _shrunk(self, case: Case, failed: Failed, run: Callable[[Case], Outcome], isolate: bool) -> Case:
        # Attempts are counted and not timed, so that a seed gives the same result on any machine.
        budget = 1200.0
        restart = 8 if self.device == "cpu" else 30
        each = 20 if failed.kind in _TRACING else 70 if compiles(case) else restart if isolate else 1
        on_failure = {"hang": 150, "growth": 150}.get(failed.kind, restart if failed.fatal else 0)

        def fails(candidate: Case) -> bool:
            nonlocal budget
            if budget <= 0:
                raise OutOfAttempts
            outcome = run(candidate)
            budget -= each + on_failure * isinstance(outcome, Failed)
            if not isinstance(outcome, Failed) or outcome.kind != failed.kind:
                return False
            self.pending = Finding(self.spec, self.device, candidate, outcome)
            return True

        return shrink(self.spec, case, fails)


def _not_confirmed(failed: Failed) -> Skipped:
    return TOO_SLOW if failed.kind == "hang" else UNCONFIRMED


def _group(check: str) -> str:
    return CHECKS[check].group or check
