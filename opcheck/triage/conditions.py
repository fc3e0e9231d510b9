"""What it takes for a case to fail: the least set of changes from a call that passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from opcheck.case import Case
from opcheck.checks.base import RunCase
from opcheck.inputs import edits
from opcheck.inputs.sizes import fitted
from opcheck.model.kinds import Family, SkipKind
from opcheck.model.outcome import Failed, Outcome, Passed, Skipped
from opcheck.model.spec import Spec
from opcheck.triage.changes import Change, Trait


def conditions_of(spec: Spec, case: Case, failed: Failed, changes: Sequence[Change], run: RunCase) -> list[Change]:
    """Those of a failing case's changes without which it passes. Each of the others stays undone."""

    def fails_alike(outcome: Outcome) -> bool:
        return isinstance(outcome, Failed) and (failed.gives_nan or not outcome.gives_nan)

    def fails(candidate: Case) -> bool:
        return fails_alike(run(candidate))

    needed: list[Change] = []
    # Undoing the changes one by one may cost a build or a worker for each.
    guess = _with_the_likeliest_alone(case, changes, fails)
    simpler, untried = guess or (_without_incidentals(spec, case, changes, fails), list(changes))
    # A change may be needed, or may be free to go, only once a later one has gone. So there is a second round.
    for _ in range(2):
        before, undecided = simpler, []
        for change in untried:
            if any(_says_as_much(other, change) for other in needed) or _is_undone(spec, change, simpler):
                continue
            candidate = change.undo(simpler)
            outcome = run(candidate)
            if _passes(outcome):  # twice, since an op that reads stray memory passes now and then by luck
                outcome = run(candidate)
            if _passes(outcome):
                needed.append(change)
            elif fails_alike(outcome):
                simpler = candidate
            undecided.append(change)
        if simpler == before:
            break
        untried = undecided
    if not needed and (left := [change for change in changes if not _is_undone(spec, change, simpler)]):
        # None could be tried alone, since the op refuses what lies between, or would have to compile it.
        together = _together([change for change in left if not change.is_of(Family.VALUES)] or left)
        needed = [together] if _passes(run(together.undo(simpler))) else []
    if any(change.trait is Trait.HISTORY for change in needed):
        # Values and sizes that merely differ from the earlier call's are not the point.
        return [change for change in needed if not change.is_of(Family.VALUES, Family.SIZE)]
    return needed


def without_those_of_shrinking(conditions: Sequence[Change], as_drawn: Iterable[Change]) -> list[Change]:
    """Repeated values may only make a slight error plain. They are no cause if the drawn case had none."""
    drawn = {each.phrase for each in as_drawn}
    return [each for each in conditions if each.trait is not Trait.REPEATS or each.phrase in drawn] or [*conditions]


def _together(some: Sequence[Change]) -> Change:
    def undo(case: Case) -> Case:
        return functools.reduce(lambda simpler, change: change.undo(simpler), some, case)

    telling = [each for index, each in enumerate(some) if not any(_says_as_much(one, each) for one in some[:index])]
    phrase = " and ".join(dict.fromkeys(change.phrase for change in telling))
    return replace(min(some, key=lambda change: change.priority), phrase=phrase, undo=undo, is_several=len(some) > 1)


def _is_undone(spec: Spec, change: Change, case: Case) -> bool:
    """A size that is back at its simplest would only be moved away again by the steps that lead there."""
    if change.is_of(Family.SIZE, Family.EMPTY):
        if case.call.sizes[change.argument] == spec.sizes[change.argument].plain:
            return True
    return change.undo(case) == case


def _passes(outcome: Outcome) -> bool:
    return isinstance(outcome, Passed) or (isinstance(outcome, Skipped) and outcome.kind is SkipKind.NOTHING_TO_VARY)


def _says_as_much(needed: Change, other: Change) -> bool:
    """As "x holds NaN" does for "x holds the values shown", and an empty batch for there being one."""
    return needed.argument == other.argument and needed.family in (other.family, Family.EMPTY)


def _with_the_likeliest_alone(
    case: Case, changes: Sequence[Change], fails: Callable[[Case], bool]
) -> tuple[Case, list[Change]] | None:
    """If it still fails with only the changes of the trait that says most. Those are returned too."""
    first = min((change.priority for change in changes), default=0)
    if not (others := [change for change in changes if change.priority > first]):
        return None
    alone = _together(others).undo(case)
    return (alone, [change for change in changes if change.priority == first]) if fails(alone) else None


def _without_incidentals(spec: Spec, case: Case, changes: Sequence[Change], fails: Callable[[Case], bool]) -> Case:
    """Shrinking leaves sizes and values at the edge of failing, where each alone looks needed and none is."""
    sizes = [change for change in changes if change.is_of(Family.SIZE)]
    resized = functools.reduce(lambda simpler, change: change.undo(simpler), sizes, case)
    # A size may be needed where the values are not. And among a few elements, an error may hide in their rounding.
    usual = {name: (size and spec.sizes[name].plain) or size for name, size in resized.call.sizes.items()}
    candidates = [resized, case, resized.with_calls(edits.resized(spec, resized.call, fitted(spec, usual)))]
    starts = [each for index, each in enumerate(candidates) if each not in candidates[:index]]
    for start in starts if len(case.calls) == 1 else ():
        redrawn = start.with_calls(edits.refilled(spec, start.call, seed=1))
        if redrawn != case and fails(redrawn):
            return redrawn
    return case
