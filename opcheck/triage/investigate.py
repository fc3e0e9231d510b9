"""From a failure to a finding: rule out the known causes, reproduce it, shrink it, and find its conditions."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from opcheck.case import Call, Case
from opcheck.checks import attribution
from opcheck.checks.base import Check, Failure, RunCase
from opcheck.compare.noise import is_half
from opcheck.inputs.simplest import simplest_call
from opcheck.model.findings import Finding
from opcheck.model.kinds import Family, Fatal, SkipKind
from opcheck.model.outcome import Failed, Mismatch, Outcome, Passed, Skipped
from opcheck.model.properties import Property
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.triage.advice import advice_on, advice_on_values
from opcheck.triage.causes import EVERY_CALL, NOT_REPRODUCED, PRECISION, Cause, key_of, plain_key
from opcheck.triage.changes import Change, Trait, changes, instead_of
from opcheck.triage.conditions import conditions_of, without_those_of_shrinking
from opcheck.triage.minimize import SMALL_EXCESS, Minimizer
from opcheck.triage.scopes import nearest_scope, scope_of
from opcheck.triage.shrink import OutOfAttempts
from opcheck.workers.execute import Executor
from opcheck.workers.steps import Variant
from opcheck.workers.subject import Subject

MAX_INQUIRIES = 4  # for each check and kind of failure; later ones are only counted
SECONDS_ON_A_GPU = 40  # for all inquiries; past it, and once there is a finding, each of those gets one
TRIES_TO_REPRODUCE = 3  # a race needs more than one
# What shrinking a failure may spend on kernels, in the prices of `builds.py`. Its conditions get twice that.
FOR_BUILDS = 4.0

SEEN_ONCE = "It was seen once, and not again in a fresh process, so the op may have a race."
UNCONFIRMED = Skipped("it failed once, but never again in a fresh process", SkipKind.UNCONFIRMED)
TOO_LARGE = {
    Fatal.HANG: Skipped("the op or the reference is too slow at this size", SkipKind.TOO_LARGE),
    Fatal.OUT_OF_MEMORY: Skipped("the op or the reference takes too much memory at this size", SkipKind.TOO_LARGE),
}
_NOT_SELECTED = Skipped("the check is not selected")


class Investigator:
    def __init__(self, subject: Subject, *on_finding: Callable[[Finding], None]) -> None:
        """Only the subject's own checks are run. Each new finding is handed to the functions `on_finding`."""
        self.subject, self.on_finding = subject, on_finding
        self.checks = {check.name: check for check in subject.checks}
        self.causes: list[Cause] = []
        self._have_ended_a_worker: set[Cause] = set()  # on another call than their finding's
        self.is_busy = False  # it stays true where an investigation is interrupted
        self._pending: Finding | None = None  # reproduced, and the smallest so far
        self._inquiries: Counter[tuple[str, str]] = Counter()
        self._seconds = 0.0
        self._unconfirmed: set[tuple[str, str]] = set()

    def investigate(
        self, case: Case, failed: Failed, executor: Executor, history: Sequence[Call] = (), is_minimal: bool = False
    ) -> tuple[str, Outcome]:
        """Report a failure if its cause is new. Returns the check and the outcome that it counts as."""
        self.is_busy, start = True, time.monotonic()
        counts_as = self._investigate(case, failed, executor, history, is_minimal)
        self._seconds += time.monotonic() - start
        self.is_busy, self._pending = False, None
        return counts_as

    @property
    def costly_causes(self) -> list[Cause]:
        """Each repeat of these may cost a process, or a timeout."""
        return [each for each in self.causes if each.failure.ends_the_worker or each in self._have_ended_a_worker]

    def keep_pending(self) -> None:
        """After an interruption, report what was being shrunk as it stands."""
        if self._pending:
            self._add(Cause(self._pending))
            self._pending = None

    def distinct_findings(self) -> list[Finding]:
        """Without those that a later one explains, so that the order of the search does not show."""
        return [
            cause.finding
            for position, cause in enumerate(self.causes)
            if not any(
                later.key and later.explains(self.checks[cause.finding.check], cause)
                for later in self.causes[position + 1 :]
            )
        ]

    def would_repeat(self, spec: Spec, case: Case) -> bool:
        """Whether a later case is sure to fail from a known cause, and so not worth its time."""
        check = self.checks[case.check]
        for cause in self.causes:
            if cause.failure.place and cause.finding.check == case.check and not self._compiles(case):
                continue  # a repeat raises at the same place, and costs nothing; a silent fault may lie beside it
            if self._compiles(case) and self._compiles(cause.finding.minimal):
                return True
            if cause.is_recognisable and attribution.can_explain(cause.finding.check, check, case):
                if cause.key == Trait.HISTORY or cause.is_sure_to_show_on(spec, check, case):
                    return True
        return False

    def _investigate(
        self, case: Case, failed: Failed, executor: Executor, history: Sequence[Call], is_minimal: bool
    ) -> tuple[str, Outcome]:
        signature = case.check, failed.kind
        if self._has_a_known_key(case, failed):
            return case.check, failed
        is_late = self.subject.device != "cpu" and self._seconds > SECONDS_ON_A_GPU and bool(self.causes)
        if self._inquiries[signature] >= (1 if self._compiles(case) or is_late else MAX_INQUIRIES):
            never_confirmed = signature in self._unconfirmed and not self.causes
            return case.check, _not_confirmed(failed) if never_confirmed else failed
        if not (unexplained := self._without_known_causes(case, failed, executor)):
            return case.check, failed
        is_minimal, (case, failed) = is_minimal and unexplained[0] is case, unexplained

        self._inquiries[signature] += 1
        cause = None
        with executor.fresh() as own:  # one for all the steps, since a worker on a GPU takes a second to start
            if reproduced := self._reproduce(case, failed, own, history):
                if attribution.depends_on_history(reproduced[0]) and any(c.key == Trait.HISTORY for c in self.causes):
                    return reproduced[0].check, failed
                try:
                    cause = self._cause_of(*reproduced, own, is_minimal)
                except OutOfAttempts:
                    cause = Cause(replace(self._pending, cause=str(Trait.VALUES))) if self._pending else None
        if not reproduced and _is_gross(failed) and not self.causes:  # a known fault may have damaged that process
            finding = self._finding(case, replace(failed, message=f"{failed.message}\n{SEEN_ONCE}"), executor)
            cause = Cause(replace(finding, cause=NOT_REPRODUCED))
        if cause is None:
            self._unconfirmed.add(signature)
            return case.check, failed if self.causes else _not_confirmed(failed)
        if not any(known.explains(self.checks[cause.finding.check], cause) for known in self.causes):
            self._add(cause)
        return cause.finding.check, failed

    def _has_a_known_key(self, case: Case, failed: Failed) -> bool:
        return any(
            known.has_the_key_of(self.checks[case.check], case, failed)
            or (self._compiles(case) and attribution.misleads_the_compiler(known.finding.check, failed))
            for known in self.causes
        )

    def _without_known_causes(self, case: Case, failed: Failed, executor: Executor) -> Failure | None:
        """A case like it that fails without the traits of any known cause. None if it needs one of them."""
        spec, check = executor.subject.spec, self.checks[case.check]
        for known in self.causes:
            if known.may_be_behind(check, case, failed) and (without := known.avoided(spec, check, case)) != case:
                if not isinstance(outcome := executor.run(without), Failed):
                    if failed.ends_the_worker:
                        self._have_ended_a_worker.add(known)
                    return None
                case, failed = without, outcome
        return case, failed

    def _reproduce(self, case: Case, failed: Failed, executor: Executor, history: Sequence[Call]) -> Failure | None:
        """The failure in a fresh process, under the check that says most about it. `executor` has run nothing."""
        if failed.was_stopped:
            return case, failed  # reaching the full limit once more, after shrinking, is enough to confirm it
        alone = executor.run_first(case)
        deeper = attribution.deeper_cause(executor.subject.spec, case, failed, self._if_selected(executor.run))
        run_fresh = self._if_selected(executor.run_fresh)
        if deeper and isinstance(again := run_fresh(deeper[0]), Failed):
            return deeper[0], again
        if isinstance(alone, Failed):
            return case, alone
        candidates = attribution.after_history(history, case) if history else []
        candidates += [] if self._compiles(case) else [case] * (TRIES_TO_REPRODUCE - 1)
        return next(((each, again) for each in candidates if isinstance(again := run_fresh(each), Failed)), None)

    def _cause_of(self, case: Case, failed: Failed, executor: Executor, is_minimal: bool) -> Cause | None:
        """None if the failure does not hold up."""
        spec, check, as_drawn = executor.subject.spec, self.checks[case.check], case
        note_pending = functools.partial(self._note_pending, executor)
        note_pending(case, failed)
        with executor.ledger.extra(FOR_BUILDS):
            if smallest := check.shrink(spec, case, failed, executor.run):  # it says itself what the failure needs
                case, failed = smallest
                found = changes(spec, check.options, case, with_values=False)
                needed = [each for each in found if each.family in case.options or each.trait is Trait.LARGE_SIZE]
                return Cause(replace(self._finding(case, failed, executor), cause=key_of(failed, needed)), needed)

        minimizer = Minimizer(executor, case, failed, note_pending)
        with executor.ledger.extra(2 * FOR_BUILDS):
            if not is_minimal:
                with executor.ledger.extra(FOR_BUILDS):
                    related = [c for c in self.causes if attribution.can_explain(c.finding.check, check, case)]
                    if not (smallest := minimizer.smallest(related)):
                        return None
                case, failed = smallest
            run = self._if_selected(minimizer.run)
            self._pending = self._as_it_stands(executor, case, failed)
            case, failed = attribution.as_reported(spec, case, run) or (case, failed)
            self._pending = self._as_it_stands(executor, case, failed)
            check = self.checks[case.check]
            conditions = conditions_of(spec, case, failed, list(changes(spec, check.options, case)), run)
            conditions = [each for each in conditions if _is_proven(each, case, failed, executor)]
            conditions = without_those_of_shrinking(conditions, changes(spec, {}, Case(case.check, as_drawn.calls)))
            seen_on = [case, replace(as_drawn, check=case.check, options=case.options)]
            advice = advice_on(seen_on, failed, conditions, minimizer.executor)
            scope = nearest_scope(spec, check, seen_on, conditions, run)
            key = key_of(failed, conditions)
            if key == EVERY_CALL and isinstance(run(case.with_calls(simplest_call(spec))), Passed):
                key = str(Trait.VALUES)  # those that were drawn anew happened to fail too
            if key == EVERY_CALL and scope is Scope.VALUES and spec.example is not None:
                advice = advice or advice_on_values(spec, case.with_calls(spec.example), run)

        phrases = [each.phrase for each in conditions]
        if broken := self._broken(executor):
            phrases, key = [broken.negation, *phrases], broken.negation
            scope = scope if scope is Scope.EXTREME else Scope.BEYOND  # the looser spec has no example to go by
        finding = replace(
            self._finding(case, failed, executor),
            conditions=tuple(dict.fromkeys(phrases)),
            passes_when=tuple(dict.fromkeys(filter(None, (instead_of(spec, each, case) for each in conditions)))),
            families=frozenset(str(each.family) for each in conditions),
            advice=advice or _hint(case, failed, conditions),
            cause=key,
            scope=scope,
        )
        return Cause(finding, conditions)

    def _broken(self, executor: Executor) -> Property | None:
        index = executor.variant.broken
        return None if index is None else self.subject.spec.properties[index]

    def _note_pending(self, executor: Executor, case: Case, failed: Failed) -> None:
        # A case that hit a limit may be merely large, until it is confirmed at its smallest.
        self._pending = None if failed.was_stopped else self._as_it_stands(executor, case, failed)

    def _as_it_stands(self, executor: Executor, case: Case, failed: Failed) -> Finding:
        spec = Variant(executor.variant.broken).of(self.subject.spec)
        failed = replace(failed, message=f"{failed.message}\n{_seen_with(self.checks[case.check], case)}")
        return Finding(spec, self.subject.device, case, failed, rule=self.checks[case.check].rule)

    def _finding(self, case: Case, failed: Failed, executor: Executor) -> Finding:
        """Its spec has none of the allowances that the search has made."""
        spec = Variant(executor.variant.broken).of(self.subject.spec)
        check = self.checks[case.check]
        scope = scope_of(spec, check, case)
        return Finding(spec, self.subject.device, case, failed, families=frozenset(), scope=scope, rule=check.rule)

    def _add(self, cause: Cause) -> None:
        self.causes.append(cause)
        for function in self.on_finding:
            function(cause.finding)

    def _compiles(self, case: Case) -> bool:
        return self.checks[case.check].needs(self.subject.spec, case).compiler

    def _if_selected(self, run: RunCase) -> RunCase:
        return lambda case: run(case) if case.check in self.checks else _NOT_SELECTED


def _seen_with(check: Check, case: Case) -> str:
    """For a finding whose conditions were not tried. Its options are part of what was run."""
    options = filter(None, (check.options[name].phrase(value) for name, value in case.options.items()))
    circumstances = " and ".join(options)
    return "There was no time to find what it needs." + f" It was seen when {circumstances}." * bool(circumstances)


def _hint(case: Case, failed: Failed, conditions: Sequence[Change]) -> str:
    traits = {each.trait for each in conditions}
    has_half = any(is_half(tensor.dtype) for tensor in case.call.tensors.values())
    if has_half and {Trait.DTYPE, Trait.LARGE_SIZE} <= traits and isinstance(failed.evidence, Mismatch):
        return "That takes half precision and many elements, so look for a sum that is not kept in float32."
    return ""


def _is_proven(condition: Change, case: Case, failed: Failed, executor: Executor) -> bool:
    if plain_key(failed) == PRECISION:  # a small error needs many elements to show, so a pass on fewer proves nothing
        return not condition.is_of(Family.SIZE) and condition.trait not in (Trait.VALUES, Trait.REPEATS)
    if failed.ends_the_worker and not failed.was_stopped and condition.is_of(Family.VALUES):
        # Whether a stray access is caught depends on where the tensors lie, and so on what the worker ran before.
        return not isinstance(executor.run_fresh(condition.undo(case)), Failed)
    return True


def _is_gross(failed: Failed) -> bool:
    """A busy machine can explain a crash or a hang, but no wrong value."""
    return getattr(failed.evidence, "excess", 0) >= SMALL_EXCESS


def _not_confirmed(failed: Failed) -> Skipped:
    return TOO_LARGE.get(failed.kind, UNCONFIRMED)  # type: ignore[call-overload]
