"""scale: the op at the sizes that models use, and with offsets past 2^31.

There are four ways to make a call large, and `way.py` says what they have in common. `drawn` holds the op against the
reference. `copies`, `pool` and `stride` go where no reference could, and hold the op against itself on a small call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcheck.case import Call, Case
from opcheck.checks.base import CostlyCheck, Effort, Failure, Needs, Option, RunCase
from opcheck.checks.production import WITH_GRADIENTS
from opcheck.checks.scale.copies import Copies
from opcheck.checks.scale.drawn import Drawn
from opcheck.checks.scale.offsets import Pool, Stride
from opcheck.checks.scale.threshold import threshold
from opcheck.checks.scale.way import Way, plain_call
from opcheck.model.endings import Skip
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.trial import Trial

DRAWN = Drawn()
WAYS: tuple[Way, ...] = (Copies(), Pool(), Stride(), DRAWN)


class ScaleCheck(CostlyCheck):
    name = "scale"
    options = {
        "along": Option(values=str, essential=True),  # the size that is large, or the tensor whose stride is
        "copies": Option("the call is repeated to a length of {:,}", int, is_length=True),
        "pool": Option("the indexed rows come after {:,} others", int, is_length=True),
        "stride": Option("a stride is {:,}", int, is_length=True),
        "grad": WITH_GRADIENTS,
    }

    def run(self, trial: Trial, case: Case) -> None:
        _way_of(case).run(trial, case)

    def repro(self, script: Script, case: Case, failed: Failed) -> str:
        return _way_of(case).repro(script, case, failed)

    def later_cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
        if effort.quick:
            raise Skip("the effort is quick")
        if not spec.sizes:
            raise Skip("the spec has no size to vary")
        for way in WAYS:  # an op that fails every call in a small way, as by writing to an input, has no sound one
            yield from way.cases(spec, calls or [plain_call(spec)], effort)

    def needs(self, spec: Spec, case: Case) -> Needs:
        patience = 1 if _way_of(case) is DRAWN else 8  # it may wait for other processes to free the GPU
        return Needs(patience=patience, builds=4.0, may_outgrow_limits=True)

    def shrink(self, spec: Spec, case: Case, failed: Failed, run: RunCase) -> Failure | None:
        if "along" not in case.options:
            return None
        way = _way_of(case)
        if "grad" in case.options and isinstance(run(case.without("grad")), Failed):
            case = case.without("grad")
        if not (found := threshold(spec, way, case, run)):
            return case, replace(failed, call=way.described(spec, case))
        (case, failed), passes = found
        sentence = f"Fails from {way.amount(case):,} {way.unit(spec, case)}"
        sentence += "." if passes is None else f", and passes at {passes:,}."
        if "grad" in case.options:
            sentence += " It passes where no gradient is taken."
        return case, replace(failed, message=f"{failed.message}\n{sentence}", call=way.described(spec, case))


def _way_of(case: Case) -> Way:
    return next((way for way in WAYS if way.option in case.options), DRAWN)
