"""Whether a run without findings has checked enough to be a pass. Every way into opcheck ends here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from opcheck.checks.base import Check
from opcheck.checks.registry import COMPILE, DENSE, DISTRIBUTION, is_asked_for
from opcheck.model.findings import Run
from opcheck.model.kinds import Gap, SkipKind
from opcheck.model.outcome import Outcome, Passed, Skipped
from opcheck.support.text import counted

# A busy machine can cause a failure or two that never comes back. More than this, for one check, points at the op.
TOLERATED_UNCONFIRMED = 2
MOST_REFUSALS_FOR_EACH_CALL = 20  # that the op takes


@dataclass
class Evidence:
    """What the calls of a run came to. Empty ones are kept apart, since any op is right on no elements."""

    accepted: int = 0
    refused: int = 0
    ruled_out: int = 0  # not run, since the reference has refused all like them
    refused_by_the_op: int = 0  # with no call nearby that it takes
    first_refusal: Skipped | None = None
    last_skip: Skipped | None = None
    accepted_non_empty: bool = False
    passed_non_empty: set[str] = field(default_factory=set)  # checks
    unanswered: str = ""  # what was still running when the time ran out, if that leaves the verdict open

    def add(self, outcomes: Mapping[str, Outcome], empty: bool = False) -> bool:
        """Take the outcomes of one call, by check. Returns whether the call is in the domain."""
        last = list(outcomes.values())[-1]
        self.last_skip = last if isinstance(last, Skipped) else None
        if isinstance(last, Skipped) and last.outside:
            self.refused += 1
            self.first_refusal = self.first_refusal or last
            return False
        self.accepted += 1
        if not empty:
            self.accepted_non_empty = True
            self.passed_non_empty |= {check for check, outcome in outcomes.items() if isinstance(outcome, Passed)}
        return True


def conclude(run: Run, checks: Sequence[Check], evidence: Evidence) -> None:
    """Add the notes that are due, and say why the run is no pass if it has no findings and yet is none."""
    if flaky := [name for name, tally in run.tallies.items() if tally.skips_of(SkipKind.UNCONFIRMED)]:
        run.notes.append(f"A failure in {', '.join(flaky)} could not be reproduced. The op may have a race.")
    run.left_out += _left_out(run)
    if evidence.accepted_non_empty and (outside := evidence.refused + evidence.ruled_out) > evidence.accepted:
        run.notes.append(f"On {outside} of {counted(outside + evidence.accepted, 'call')} {evidence.first_refusal}")
    if not run.findings and (gap := _gap(run, checks, evidence)):
        run.gap, run.unchecked = gap


def _left_out(run: Run) -> Iterator[str]:
    if run.spec and run.spec.reference is None and run.tallies.get(DENSE.name):
        yield "the values (there is no reference)"
    unbuilt = sum((tally.skips_of(SkipKind.NOT_BUILT) for tally in run.tallies.values()), Counter[str]())
    yield from (f"{counted(count, 'case')} with {reason}" for reason, count in unbuilt.items())
    yield from run.coverage.left_out


def _gap(run: Run, checks: Sequence[Check], evidence: Evidence) -> tuple[Gap, str] | None:
    tallies = run.tallies.values()
    if evidence.unanswered:
        return Gap.OUT_OF_TIME, f"the time budget ran out {evidence.unanswered}"
    if evidence.first_refusal and not evidence.accepted_non_empty:
        if evidence.refused == 1 and not evidence.accepted:
            return Gap.NOTHING_RAN, str(evidence.first_refusal)
        inputs = "every input but empty ones" if evidence.accepted else "every input"
        return Gap.NOTHING_RAN, f"on {inputs} {evidence.first_refusal}"
    if evidence.refused_by_the_op > MOST_REFUSALS_FOR_EACH_CALL * evidence.accepted:
        calls = counted(evidence.refused_by_the_op + evidence.accepted, "call")
        return Gap.MOSTLY_REFUSED, f"the op took only {evidence.accepted} of {calls}"
    for tally in tallies:
        if tally.failed or tally.skips_of(SkipKind.UNCONFIRMED).total() > TOLERATED_UNCONFIRMED:
            return Gap.UNCONFIRMED_FAILURES, "several cases failed, but none did so again in a fresh process"
    for check in checks:
        if gap := _gap_of_check(run, check, evidence):
            return gap
    if run.spec and run.spec.reference and not run.spec.stock and _has_no_random_value_compared(run):
        drawn = run.tallies.get(DISTRIBUTION.name)
        why = "; ".join(drawn.skips) if drawn else f"the check {DISTRIBUTION.name} is not selected"
        return Gap.NOTHING_COMPARED, f"the op is random, and no value was compared: {why}"
    if not any(tally.passed for tally in tallies):
        reasons = dict.fromkeys(reason for tally in tallies for reason in tally.skips)
        if evidence.last_skip and [*reasons] == [
            evidence.last_skip.reason
        ]:  # as in a replay; it also says what was raised
            return Gap.NOTHING_RAN, str(evidence.last_skip)
        return Gap.NOTHING_RAN, "; ".join(reasons) or "no check was selected"
    return None


def _has_no_random_value_compared(run: Run) -> bool:
    """A rate of 0 or an empty tensor may pass, which says nothing about the draws."""
    dense, distribution = (run.tallies.get(check.name) for check in (DENSE, DISTRIBUTION))
    is_random = dense is not None and dense.skips_of(SkipKind.RANDOM).total() > dense.passed
    return is_random and not (distribution and distribution.passed)


def _gap_of_check(run: Run, check: Check, evidence: Evidence) -> tuple[Gap, str] | None:
    tally = run.tallies[check.name]
    # Other checks pass even an op that returns nothing, which says little.
    if check.name not in evidence.passed_non_empty and (check is DENSE or not (run.spec and run.spec.reference)):
        for reason in tally.skips_of(SkipKind.NOTHING_TO_COMPARE):
            return Gap.NOTHING_COMPARED, f"no results were compared: {reason}"
    if not is_asked_for(check):
        return None
    if not tally.passed and (reasons := tally.skips - tally.skips_of(SkipKind.NOT_APPLICABLE)):
        what = "nothing was compiled" if check is COMPILE else f"the check {check.name} never ran"
        return Gap.CHECK_NEVER_RAN, f"{what}: {'; '.join(reasons)}"
    if (reasons := tally.skips_of(SkipKind.COULD_NOT_RUN)).total() > tally.passed:
        return Gap.CHECK_NEVER_RAN, f"{check.name} could not run on most of its calls: {'; '.join(reasons)}"
    return None
