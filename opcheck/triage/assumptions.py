"""Judging a call that breaks a property, after it has gone wrong. The same call with the property kept decides."""

from __future__ import annotations

from dataclasses import replace

from opcheck.case import Call, Case
from opcheck.inputs.edits import conformed
from opcheck.model.findings import Assumption, Limit
from opcheck.model.kinds import SkipKind
from opcheck.model.outcome import Failed, Outcome, Passed, Skipped
from opcheck.model.properties import Property
from opcheck.workers.execute import Executor

LONGEST_CONSEQUENCE = 160  # characters


def goes_wrong(outcome: Outcome) -> bool:
    return isinstance(outcome, Failed) or (isinstance(outcome, Skipped) and outcome.kind is SkipKind.REFUSED)


def with_the_property_kept(case: Case, executor: Executor) -> tuple[Case, Outcome]:
    """The nearest case that keeps every property, and what comes of it. `executor` is for the one that does not."""
    keeping = executor.under(replace(executor.variant, broken=None))
    kept = case.with_calls(conformed(keeping.subject.spec, executor.subject.spec, case.call))
    return kept, keeping.run(kept)


def needs_the_break(kept: Outcome) -> bool:
    return isinstance(kept, Passed) or (isinstance(kept, Skipped) and kept.kind is SkipKind.NOTHING_TO_VARY)


def remark_on(op: str, case: Case, kept: Case, broken: Property, outcome: Outcome) -> Limit | Assumption:
    """An op that refuses the call does check the property."""
    if isinstance(outcome, Skipped):
        assert outcome.raised is not None
        return Limit.of_refusal(op, case.check, outcome.raised, broken.phrase, {broken.subject: broken.negation})
    assert isinstance(outcome, Failed)
    consequence = outcome.message.partition("\n")[0][:LONGEST_CONSEQUENCE]
    return Assumption(op, broken.phrase, consequence, _what_differs(case.call, kept.call, broken))


def _what_differs(call: Call, kept: Call, broken: Property) -> str:
    """The first of the property's arguments that has another shape or number, or other values that are few."""
    described, usual = call.describe(), kept.describe()
    for name in (name for name in described if name in broken.params):
        if described[name] != usual.get(name, described[name]):  # one that is computed from others is not in `kept`
            return f"{name} = {described[name]}"
        values = call.tensors[name].shown_values() if name in call.tensors else ""
        if values and not (name in kept.tensors and kept.tensors[name].shown_values() == values):
            return f"{name} = {values}"
    return ""
