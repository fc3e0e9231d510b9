"""scale: the op at the sizes that models use, and with offsets past 2^31.

There are four ways to make a call large, and `way.py` says what they have in common. `drawn` holds the op against the
reference. `copies`, `pool` and `stride` go where no reference could, and hold the op against itself on a small call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcheck.case import Call, Case
from opcheck.checks.base import Cause, Cost, Effort, Failure, Needs, Option, ResultCheck, RunCase
from opcheck.checks.production import WITH_GRADIENTS, ProductionCheck
from opcheck.checks.scale.copies import Copies
from opcheck.checks.scale.drawn import Drawn
from opcheck.checks.scale.offsets import Pool, Stride
from opcheck.checks.scale.threshold import threshold
from opcheck.checks.scale.way import Way, plain_call
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.trial import Trial

DRAWN = Drawn()
WAYS: tuple[Way, ...] = (Copies(), Pool(), Stride(), DRAWN)


class ScaleCheck(ProductionCheck):
    name = "scale"
    options = {
        "along": Option(values=str, essential=True),  # the size that is large, or the tensor whose stride is
        "copies": Option("the call is repeated to a length of {:,}", int),
        "pool": Option("the indexed rows come after {:,} others", int),
        "stride": Option("a stride is {:,}", int),
        "grad": WITH_GRADIENTS,
    }
    for_builds = 4.0
    may_outgrow_limits = True

    def run(self, trial: Trial, case: Case) -> None:
        _way_of(case).run(trial, case)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        return _way_of(case).repro(script, case, failed)

    def why_not(self, spec: Spec, effort: Effort) -> str:
        if effort.quick:
            return "the effort is quick"
        return "" if spec.sizes else "the spec has no size to vary"

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        for way in WAYS:  # an op that fails every call in a small way, as by writing to an input, has no sound one
            yield from way.cases(spec, calls or [plain_call(spec)], effort)

    def needs(self, spec: Spec, case: Case) -> Needs:
        return Needs(patience=1 if _way_of(case) is DRAWN else 8)  # it may wait for other processes to free the GPU

    def would_repeat(self, case: Case, causes: Sequence[Cause]) -> bool:
        if any(_is_past(case, cause.finding.minimal) for cause in causes if cause.check is self):
            return True
        # The other ways first try a small call themselves.
        return _way_of(case) is DRAWN and super().would_repeat(case, causes)

    def is_explained_by(self, cause: Cause, known: Cause) -> bool:
        """A large case that was shrunk may end at a fault that small calls have shown."""
        is_shrunk = "along" not in cause.finding.minimal.options
        if is_shrunk and isinstance(known.check, ResultCheck) and not known.is_slight and cause.is_like(known):
            return True
        return super().is_explained_by(cause, known)

    def shrink_cost(self, case: Case, failed: Failed) -> Cost | None:
        return None if "along" in case.options else super().shrink_cost(case, failed)

    def refine(self, spec: Spec, case: Case, run: RunCase) -> Failure | None:
        if "along" not in case.options:
            return None
        way = _way_of(case)
        if "grad" in case.options and isinstance(run(case.without("grad")), Failed):
            case = case.without("grad")
        if not (found := threshold(spec, way, case, run)):
            return None
        (case, failed), passes = found
        sentence = f"Fails from {way.amount(case):,} {way.unit(spec, case)}"
        sentence += "." if passes is None else f", and passes at {passes:,}."
        if "grad" in case.options:
            sentence += " It passes where no gradient is taken."
        return case, replace(failed, message=f"{failed.message}\n{sentence}")


def _way_of(case: Case) -> Way:
    return next((way for way in WAYS if way.option in case.options), DRAWN)


def _is_past(case: Case, known: Case) -> bool:
    """Whether a case lies beyond the threshold of a known failure."""
    way, known_way = _way_of(case), _way_of(known)
    if DRAWN not in (way, known_way):  # one 32-bit offset shows along every size, and in each way to reach 2^31
        return True
    along = case.options.get("along")
    if along != known.options.get("along") or ("grad" in known.options and "grad" not in case.options):
        return False
    return along is None or way.amount(case) >= known_way.amount(known)
