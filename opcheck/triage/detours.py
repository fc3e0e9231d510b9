"""Searching around what the op refuses: each refused call is changed, as little as will do, into one that it takes.

Nothing is assumed from one refusal to the next, so a limit can hide no call that the op would have accepted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from opcheck.case import Call, Case
from opcheck.checks.base import Check, RunCase
from opcheck.inputs.edits import resized
from opcheck.inputs.sizes import fitted
from opcheck.model.findings import Limit, Run
from opcheck.model.kinds import Family, SkipKind
from opcheck.model.outcome import Failed, Outcome, Skipped
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec
from opcheck.triage.changes import Change, Trait, changes
from opcheck.workers.execute import Executor

MOST_CHANGES = 12  # to one call; one that needs more would be little but the simplest call
FOR_BUILDS = 4.0  # to find what one limit needs, in the prices of `workers/builds.py`
_ALIGNMENTS = (2, 4, 8, 16, 32, 64, 128)


class Detours:
    def __init__(self, run: Run, spec: Spec) -> None:
        self.run, self.spec = run, spec
        self._noted: list[Raised] = []
        self._helped: Counter[tuple[str, str]] = Counter()  # by family and argument; those are tried first

    def around(self, check: Check, case: Case, refusal: Skipped, run: RunCase) -> Case | None:
        """The nearest case that the op takes. Each limit on the way is added to the run."""
        refused_sizes, run = {}, _remembering(run)
        outcome: Outcome = refusal
        for _ in range(MOST_CHANGES):
            if not isinstance(outcome, Skipped) or not outcome.turned_away:
                break
            culprit = self._culprit(check, case, outcome, run)
            if culprit is None:
                return None
            if culprit.is_of(Family.SIZE) and outcome.kind is SkipKind.REFUSED:
                refused_sizes[culprit.argument] = case.call.sizes[culprit.argument]
            case = self._without(culprit, case)
            outcome = run(case)
        if not _is_taken(outcome):
            return None
        if isinstance(outcome, Failed) and outcome.ends_the_worker:  # each further attempt may cost another
            return case
        # A size then goes back as far as the op lets it, since a fault may lie just inside the limit.
        for name, value in refused_sizes.items():
            case = next((each for each in self._near(case, name, value) if _is_taken(run(each))), case)
        return case

    def note(self, check: Check, case: Case, refusal: Skipped, executor: Executor) -> None:
        """Add the limit that a case has met, unless it is known."""
        raised = refusal.raised
        if not raised or any(raised.place == other.place for other in self._noted):
            return
        self._noted.append(raised)
        alone = (Case(case.check, (call,)) for call in case.calls)  # the op may refuse no more than one of its calls
        with executor.ledger.extra(FOR_BUILDS):
            for each in alone:
                if isinstance(outcome := executor.call_only(each), Skipped) and outcome.kind is SkipKind.REFUSED:
                    self._culprit(check, each, outcome, executor.call_only)
                    break
            else:
                self._culprit(check, case, refusal, executor.run)
            ran_out_of_builds = executor.ledger.allowance.keys is not None
        if ran_out_of_builds and not any(each.raised and each.raised.place == raised.place for each in self.run.limits):
            self._add(check, refusal, None)

    def _culprit(self, check: Check, case: Case, refusal: Skipped, run: RunCase) -> Change | None:
        """Suspects are undone one after another, and the one after which the op takes the call is at fault."""
        with_values = refusal.kind is not SkipKind.NOT_BUILT
        ordered = sorted(_one_for_each_size(changes(self.spec, check.options, case, with_values)), key=self._rank)
        for suspect in ordered:
            if (simpler := self._without(suspect, case)) == case:
                continue
            outcome = run(simpler)
            if _is_taken(outcome):
                # Another size may have given way too, and be the one that the op refuses.
                changed = _other_changed_sizes(suspect, case, simpler)
                others = (each for each in ordered if each.is_of(Family.SIZE) and each.argument in changed)
                suspect = next((each for each in others if _is_taken(run(each.undo(case)))), suspect)
                self._helped[suspect.family, suspect.argument] += 1
                self._add(check, refusal, suspect)
                return suspect
            if isinstance(outcome, Skipped) and outcome.turned_away:
                refusal = outcome
            case = simpler
        if isinstance(outcome := run(case), Skipped) and outcome.kind is SkipKind.REFUSED:
            self._add(check, outcome, None)  # it is the check itself that the op refuses, as with a gradient
        return None

    def _rank(self, suspect: Change) -> tuple[bool, int, bool]:
        # Other changes may take an empty dimension away with them, and get the blame. Few ops look at values before
        # they refuse, and each tensor has several suspects of that family.
        return (
            not suspect.is_of(Family.EMPTY),
            -self._helped[suspect.family, suspect.argument],
            suspect.is_of(Family.VALUES),
        )

    def _near(self, case: Case, name: str, value: int | None) -> Iterator[Case]:
        """With a size at the round numbers just above `value`, and then at the powers of two below it."""
        size = self.spec.sizes[name]
        if not value or size.plain is None:
            return
        power = 1 << (value - 1).bit_length()
        above = [-(-value // step) * step for step in _ALIGNMENTS if step <= max(power, size.plain)]
        below = [power >> shift for shift in range(1, power.bit_length()) if power >> shift > size.plain]
        for each in dict.fromkeys(map(size.nearest, [*above, power, *below])):
            if each not in (value, size.plain):
                sizes = fitted(self.spec, {**case.call.sizes, name: each}, spare=[name])
                yield case.with_calls(resized(self.spec, case.call, sizes))

    def _without(self, change: Change, case: Case) -> Case:
        """A size that goes back to its usual value may stand beside a long one, which then gives way."""
        if change.sizes is None:
            return change.undo(case)

        def changed(call: Call) -> Call:
            sizes = {**call.sizes, **(change.sizes or {})}
            usual = [name for name, size in self.spec.sizes.items() if sizes[name] == size.plain]
            return call if sizes == call.sizes else resized(self.spec, call, fitted(self.spec, sizes, spare=usual))

        return case.with_calls(*map(changed, case.calls))

    def _add(self, check: Check, refusal: Skipped, condition: Change | None) -> None:
        if refusal.kind is SkipKind.REFUSED and refusal.raised:
            family = str(condition.trait if condition.trait is Trait.RANK else condition.family) if condition else ""
            seen = {condition.argument: condition.phrase} if condition else {}
            self.run.add_limit(Limit.of_refusal(self.spec.title, check.name, refusal.raised, family, seen))


def _remembering(run: RunCase) -> RunCase:
    """The case that has shown a culprit is mostly the next to be tried."""
    outcomes: list[tuple[Case, Outcome]] = []

    def run_once(case: Case) -> Outcome:
        if not (known := [outcome for other, outcome in outcomes if other == case]):
            outcomes.append((case, run(case)))
        return known[0] if known else outcomes[-1][1]

    return run_once


def _one_for_each_size(found: Iterable[Change]) -> list[Change]:
    """The last change of a size takes it back to the simplest, and `_near` then moves it as far as the op allows."""
    last = {change.argument if change.is_of(Family.SIZE) else index: change for index, change in enumerate(found)}
    return [*last.values()]


def _is_taken(outcome: Outcome) -> bool:
    """Whether the op ran. If it was wrong, the search will see that."""
    return not (isinstance(outcome, Skipped) and (outcome.turned_away or outcome.outside))


def _other_changed_sizes(undone: Change, before: Case, after: Case) -> set[str]:
    return {name for name, size in before.call.sizes.items() if size != after.call.sizes[name]} - {undone.argument}
