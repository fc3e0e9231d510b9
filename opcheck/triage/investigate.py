"""From a failure to a finding: reproduce it, name the right check, shrink it, and tell it from those already known."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from opcheck.case import Call, Case
from opcheck.checks.base import Cause, Check, Failure, RunCase
from opcheck.model.findings import Condition, Finding
from opcheck.model.kinds import Family, Fatal, SkipKind
from opcheck.model.outcome import Failed, Outcome, Skipped
from opcheck.triage.advice import works
from opcheck.triage.conditions import conditions_of
from opcheck.triage.minimize import Minimizer
from opcheck.workers.execute import Executor
from opcheck.workers.subject import Subject

MAX_INQUIRIES = 4  # for each check and kind of failure; later ones are only counted
TRIES_TO_REPRODUCE = 3  # a race needs more than one
# What shrinking a failure, and then finding its conditions, may each spend on kernels, in the prices of `builds.py`.
FOR_BUILDS = 4.0
UNCONFIRMED = Skipped("it failed once, but never again in a fresh process", SkipKind.UNCONFIRMED)
TOO_LARGE = {
    Fatal.HANG: Skipped("the op or the reference is too slow at this size", SkipKind.TOO_LARGE),
    Fatal.OUT_OF_MEMORY: Skipped("the op or the reference takes too much memory at this size", SkipKind.TOO_LARGE),
}
_NOT_SELECTED = Skipped("the check is not selected")


class Investigator:
    def __init__(self, subject: Subject, *on_finding: Callable[[Finding], None]) -> None:
        """Only the subject's own checks are run. Each new finding is handed to the functions `on_finding`."""
        self.subject, self.spec, self.on_finding = subject, subject.spec, on_finding
        self.checks = {check.name: check for check in subject.checks}
        self.causes: list[Cause] = []
        self.is_busy = False  # it stays true where an investigation is interrupted
        self._pending: Failure | None = None  # reproduced, and the smallest so far
        self._inquiries: Counter[tuple[str, str]] = Counter()
        self._unconfirmed: set[tuple[str, str]] = set()

    def investigate(
        self, case: Case, failed: Failed, executor: Executor, history: Sequence[Call] = (), is_minimal: bool = False
    ) -> tuple[str, Outcome]:
        """Report a failure if its cause is new. Returns the check and the outcome that it counts as."""
        self.is_busy = True
        counts_as = self._investigate(case, failed, executor, history, is_minimal)
        self.is_busy, self._pending = False, None
        return counts_as

    def keep_pending(self) -> None:
        """After an interruption, report what was being shrunk as it stands."""
        if self._pending:
            case, failed = self._pending
            self._add(Cause(self.checks[case.check], self._finding(case, failed)))
            self._pending = None

    def distinct_findings(self) -> list[Finding]:
        """Without those that a later one of another group explains, so that the order of the search does not show."""
        distinct = []
        for position, cause in enumerate(self.causes):
            others = (later for later in self.causes[position + 1 :] if later.check.group != cause.check.group)
            if not any(cause.check.is_explained_by(cause, later) for later in others):
                distinct.append(cause.finding)
        return distinct

    def _investigate(
        self, case: Case, failed: Failed, executor: Executor, history: Sequence[Call], is_minimal: bool
    ) -> tuple[str, Outcome]:
        check, signature = self.checks[case.check], (case.check, failed.kind)
        related = [cause for cause in self.causes if cause.check.group == check.group]
        if self._is_plainly_known(check, case, failed):
            return case.check, failed
        if self._inquiries[signature] >= (1 if self._compiles(case) else MAX_INQUIRIES):
            never_confirmed = signature in self._unconfirmed and not self.causes
            return case.check, _not_confirmed(failed) if never_confirmed else failed

        # If the failure goes away with each condition of a known cause, it has that cause.
        for known in related:
            withouts = [condition.avoided(case) for condition in known.telling if condition.family != Family.HISTORY]
            if known.families == {Family.SIZE}:
                withouts = [without for without in withouts if without != case]
            if not withouts or case in withouts or known.is_slight:
                continue
            for without in withouts:
                if isinstance(outcome := executor.run(without), Failed):
                    case, failed, is_minimal = without, outcome, False
                    break
            else:
                return case.check, failed

        self._inquiries[signature] += 1
        cause = None
        if reproduced := self._reproduce(case, failed, executor, history):
            again = reproduced[0]
            if self.checks[again.check].depends_on_history(again):
                if any(Family.HISTORY in known.families for known in related):
                    return again.check, failed
            cause = self._cause_of(*reproduced, executor, is_minimal)
        if cause is None:
            self._unconfirmed.add(signature)
            return case.check, failed if related else _not_confirmed(failed)
        if not any(cause.check.is_explained_by(cause, known) for known in self.causes):
            self._add(cause)
        return cause.check.name, failed

    def _is_plainly_known(self, check: Check, case: Case, failed: Failed) -> bool:
        for known in self.causes:
            same_kind = known.failure.kind == failed.kind
            if same_kind and known.check is check and known.is_on_every_call:
                return True
            if same_kind and failed.was_stopped:  # telling two of these apart would take minutes
                return True
            if check.follows_from(case, failed, known):
                return True
        return False

    def _reproduce(self, case: Case, failed: Failed, executor: Executor, history: Sequence[Call]) -> Failure | None:
        """The failure in a fresh process, under the check that says most about it."""
        if failed.was_stopped:
            return case, failed  # reaching the full limit once more, after shrinking, is enough to confirm it
        run_fresh = functools.partial(self._run_if_selected, executor.run_fresh)
        with executor.fresh() as shared:  # most failures have no deeper cause, and a worker on a GPU takes a second
            diagnosed = self.checks[case.check].diagnose(
                case, failed, functools.partial(self._run_if_selected, shared.run)
            )
        if diagnosed and isinstance(outcome := run_fresh(diagnosed[0]), Failed):
            return diagnosed[0], outcome
        tries = 1 if self._compiles(case) else TRIES_TO_REPRODUCE
        with_history = [check.after_history(history, case.call) for check in self.checks.values()] if history else []
        for candidate in [case, *filter(None, with_history), *[case] * (tries - 1)]:
            outcome = run_fresh(candidate)
            if isinstance(outcome, Failed):
                return candidate, outcome
        return None

    def _cause_of(self, case: Case, failed: Failed, executor: Executor, is_minimal: bool) -> Cause | None:
        """None if the failure does not hold up."""
        check, as_drawn = self.checks[case.check], case
        self._note_pending(case, failed)
        cost = check.shrink_cost(case, failed)
        allowance = functools.partial(executor.ledger.extra, FOR_BUILDS)
        if cost is None:
            with executor.fresh() as own, allowance():
                case, failed = check.refine(self.spec, case, own.run) or (case, failed)
            return Cause(check, replace(self._finding(case, failed), families=frozenset()))
        with Minimizer(executor, case, failed, cost, self._note_pending) as minimizer, allowance():
            if not is_minimal:
                with allowance():
                    smallest = minimizer.smallest([known for known in self.causes if known.check.group == check.group])
                if not smallest:
                    return None
                case, failed = smallest
            run = functools.partial(self._run_if_selected, minimizer.run)
            self._pending = case, failed = check.refine(self.spec, case, run) or (case, failed)
            check = self.checks[case.check]
            conditions = conditions_of(self.spec, check, case, run)
            if failed.fatal and not failed.was_stopped:
                conditions = [each for each in conditions if not _passed_by_luck(each, case, executor)]
            candidates = check.advice(self.spec, case, failed, conditions)
            seen_on = [case, replace(as_drawn, check=case.check, options=case.options)]
            advice = next((each.text for each in candidates if works(each, seen_on, failed, minimizer.executor)), "")
        proven = check.proven(conditions, failed)
        finding = replace(
            self._finding(case, failed),
            conditions=tuple(dict.fromkeys(condition.phrase for condition in proven)),
            families=frozenset(str(condition.family) for condition in proven),
            advice=advice,
        )
        return Cause(check, finding, conditions)

    def _note_pending(self, case: Case, failed: Failed) -> None:
        # A case that hit a limit may be merely large, until it is confirmed at its smallest.
        self._pending = None if failed.was_stopped else (case, failed)

    def _add(self, cause: Cause) -> None:
        self.causes.append(cause)
        for function in self.on_finding:
            function(cause.finding)

    def _finding(self, case: Case, failed: Failed) -> Finding:
        return Finding(self.spec, self.subject.device, case, failed)

    def _compiles(self, case: Case) -> bool:
        return self.checks[case.check].needs(self.spec, case).compiler

    def _run_if_selected(self, run: RunCase, case: Case) -> Outcome:
        return run(case) if case.check in self.checks else _NOT_SELECTED


def _passed_by_luck(condition: Condition, case: Case, executor: Executor) -> bool:
    """Whether a stray access is caught depends on where the tensors lie, and so on what the worker ran before."""
    return condition.family == Family.VALUES and isinstance(executor.run_fresh(condition.undo(case)), Failed)


def _not_confirmed(failed: Failed) -> Skipped:
    return TOO_LARGE.get(failed.kind, UNCONFIRMED)  # type: ignore[call-overload]
