"""What a run needs for a pass. The reasons here are nonsense, since only their kinds may decide."""

import pytest
import torch

from opcheck import Spec
from opcheck.checks.registry import BUILT_IN
from opcheck.engine.verdict import Evidence, conclude
from opcheck.model.findings import Run, Tally
from opcheck.model.kinds import Gap, SkipKind, Wrong
from opcheck.model.outcome import Failed, Passed, Skipped

PASSED = Passed()


def skip(kind):
    return Skipped(f"lorem {list(SkipKind).index(SkipKind[kind])}", SkipKind[kind])


def concluded(calls, empty_calls=(), reference=torch.clone):
    """Each call is its outcomes by check."""
    run, evidence = Run(Spec(torch.clone, reference), "cpu", 0), Evidence()
    for index, outcomes in enumerate([*calls, *empty_calls]):
        evidence.add(outcomes, empty=index >= len(calls))
        for check, outcome in outcomes.items():
            run.tallies.setdefault(check, Tally()).add(outcome)
    conclude(run, [BUILT_IN[check] for check in run.tallies], evidence)
    assert run.ok == (run.gap is None) == (not run.unchecked)
    return run


@pytest.mark.parametrize(
    ("calls", "gap"),
    [
        ([{"dense": PASSED}], None),
        ([], Gap.NOTHING_RAN),
        ([{"dense": skip("OUTSIDE")}], Gap.NOTHING_RAN),
        ([{"sparse": skip("NOT_APPLICABLE")}], Gap.NOTHING_RAN),
        ([{"dense": skip("NOTHING_TO_COMPARE"), "leak": PASSED}], Gap.NOTHING_COMPARED),
        ([{"dense": skip("NOTHING_TO_COMPARE")}, {"dense": PASSED}], None),
        ([{"dense": skip("NOT_APPLICABLE"), "leak": PASSED}], None),
        ([{"dense": PASSED, "compile": skip("COULD_NOT_RUN")}], Gap.CHECK_NEVER_RAN),
        ([{"dense": PASSED, "compile": skip("OUT_OF_TIME")}], Gap.CHECK_NEVER_RAN),
        ([{"dense": PASSED, "compile": skip("NOT_APPLICABLE")}], None),
        ([{"dense": PASSED}, *[{"dense": skip("UNCONFIRMED")}] * 2], None),
        ([{"dense": PASSED}, *[{"dense": skip("UNCONFIRMED")}] * 3], Gap.UNCONFIRMED_FAILURES),
        ([{"dense": PASSED}, {"dense": Failed(Wrong.VALUES, "lorem")}], Gap.UNCONFIRMED_FAILURES),
    ],
)
def test_the_gap(calls, gap):
    assert concluded(calls).gap == gap


@pytest.mark.parametrize(("kind", "gap"), [("OUTSIDE", Gap.NOTHING_RAN), ("NOTHING_TO_COMPARE", Gap.NOTHING_COMPARED)])
def test_empty_calls_prove_nothing(kind, gap):
    assert concluded([{"dense": skip(kind)}], empty_calls=[{"dense": PASSED}]).gap == gap


def test_without_a_reference_the_comparison_is_that_of_modes():
    calls = [{"modes": skip("NOTHING_TO_COMPARE"), "dense": PASSED}]
    assert concluded(calls).ok
    assert concluded(calls, reference=None).gap == Gap.NOTHING_COMPARED


def test_a_pass_with_doubts_says_so():
    run = concluded([{"dense": PASSED}, {"dense": skip("UNCONFIRMED")}, *[{"dense": skip("OUTSIDE")}] * 3])
    assert run.ok
    race, refusals = run.notes
    assert race == "A failure in dense could not be reproduced. The op may have a race."
    assert refusals == f"On 3 of 5 calls {skip('OUTSIDE')}"
