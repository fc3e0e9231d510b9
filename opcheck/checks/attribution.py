"""One fault often fails several checks. This says which checks can see the same fault, and which says most about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opcheck.case import Call, Case
from opcheck.checks.base import FORWARD, Check, Failure, RunCase
from opcheck.checks.compile import CompileFault
from opcheck.checks.memory import MemoryFault
from opcheck.checks.scale import DRAWN
from opcheck.inputs.edits import with_simplest_layouts
from opcheck.model.outcome import Failed, Mismatch, Passed
from opcheck.model.spec import Spec
from opcheck.trial.slices import around

USUAL_LENGTH = 128
RESULTS = (*FORWARD, "state", "race")  # the checks that can see a wrong result of an ordinary call


def subject_of(check: str) -> str:
    return "results" if check in RESULTS else check


def can_explain(known: str, check: Check, case: Case, failed: Failed | None = None) -> bool:
    """Whether a fault that one check has found may be what fails a case of another."""
    if failed and failed.ends_the_worker and known in RESULTS:  # a stray access crashes whichever check is running
        return True
    # Several checks have an option for the backward, which is named after the check of gradients.
    return subject_of(known) in map(subject_of, (check.name, *check.blocked_by)) or known in case.options


def spoils_the_same_gradient(known: Failed, other: Failed) -> bool:
    """One `empty` in a backward leaves a gradient wrong in any way, on whichever inputs it is not filled."""
    if known.kind != MemoryFault.UNWRITTEN or not isinstance(known.context, str):
        return False
    return known.context == (other.evidence.name if isinstance(other.evidence, Mismatch) else other.context)


def misleads_the_compiler(known: str, failed: Failed) -> bool:
    """The compiler plans by the fake, so a wrong fake makes compiled code go wrong in any way."""
    return known == "fake" and not isinstance(failed.kind, CompileFault)


def deeper_cause(spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
    """A wrong result may come from an invalid sparse tensor, stray memory, a race or state. Their checks say so."""
    if case.check == "state" and not failed.fatal:  # its last call may be wrong on its own
        return _under("memory", case, run) or _as_race(case, run) or _under("dense", case, run)
    if case.check == "grad" and isinstance(failed.evidence, Mismatch):
        return _under("memory", case, run, own=True, grad=True)
    if case.check == "scale":
        return _at_a_usual_length(spec, case, run) or _in_a_few_rows(spec, case, failed, run)
    if case.check not in ("dense", "layout"):
        return None
    if failed.fatal or failed.raised:
        return _under("sparse", case, run)
    return (
        _under("sparse", case, run) or _under("memory", case, run) or _as_race(case, run) or _under("state", case, run)
    )


def after_history(history: Sequence[Call], case: Case) -> list[Case]:
    """The cases to try for a failure that does not happen without the calls that came before."""
    # A backward may keep a plan that fits only the strides of the first gradient that it got.
    layouts = [
        each for each in ("contiguous", "padded", "permuted") if each != case.options.get("incoming", "contiguous")
    ]
    backwards = [replace(case, options={**case.options, "after": each}) for each in layouts if case.check == "grad"]
    return [*backwards, Case("state", (*history, case.call))]


def depends_on_history(case: Case) -> bool:
    return case.check == "state" and len(case.calls) > 1


def as_reported(spec: Spec, case: Case, run: RunCase) -> Failure | None:
    """For a case at its smallest. One that needs a layout belongs to `layout`, and a race has to fail in a replay."""
    if case.check == "race":
        return _if_it_fails(replace(case, options={**case.options, "persistent": True}), run)
    if case.check == "dense" and (found := _if_it_fails(Case("layout", case.calls), run)):
        contiguous = case.with_calls(with_simplest_layouts(spec, case.call))
        return found if isinstance(run(contiguous), Passed) else None
    return None


def _if_it_fails(case: Case, run: RunCase) -> Failure | None:
    return (case, outcome) if isinstance(outcome := run(case), Failed) else None


def _under(check: str, case: Case, run: RunCase, **options: bool) -> Failure | None:
    """A check that only runs into an exception or a crash has nothing to add."""
    found = _if_it_fails(Case(check, (case.call,), options), run)
    return found if found and (check == "dense" or not (found[1].fatal or found[1].raised)) else None


def _as_race(case: Case, run: RunCase) -> Failure | None:
    """State makes repeats differ too, but in the same way in every fresh process."""
    if not _under("race", case, run):
        return None
    one, other = (_under("race", case, run, persistent=True) for _ in range(2))
    return one if one and other and one[1] != other[1] else None


def _at_a_usual_length(spec: Spec, case: Case, run: RunCase) -> Failure | None:
    """A large call is also one more drawn call. It may meet a fault that has nothing to do with its size."""
    if case.options.keys() - {"grad"} != {"along"}:
        return None
    shorter = DRAWN.with_amount(spec, case, spec.sizes[str(case.options["along"])].nearest(USUAL_LENGTH))
    return _if_it_fails(Case("grad" if "grad" in case.options else "dense", shorter.calls), run) if shorter else None


def _in_a_few_rows(spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
    """A large call also holds rare values. If the wrong rows are wrong on their own, its size is not the cause."""
    if [*case.options] != ["along"] or not isinstance(failed.evidence, Mismatch):
        return None
    size, wrong = spec.sizes[str(case.options["along"])], failed.evidence.wrong()
    for length, place in zip(wrong.shape, wrong.nonzero()[:1].flatten().tolist()):
        if length == case.call.sizes[size.name] and (few := around(spec, case.call, size, place)):
            return _if_it_fails(Case("dense", (few,)), run)
    return None
