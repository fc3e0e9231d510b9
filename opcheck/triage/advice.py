"""Advice: how to declare that a failure is by design. It is tried before it is given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcheck.case import Case
from opcheck.checks.base import RunCase
from opcheck.compare.oracle import EITHER_ROUNDING
from opcheck.errors import UsageError
from opcheck.inputs.corners import corners
from opcheck.inputs.edits import admits, refilled
from opcheck.inputs.overrides import Overrides
from opcheck.model.endings import Advice
from opcheck.model.kinds import Family, Wrong
from opcheck.model.outcome import Failed, Imprecise, Mismatch
from opcheck.model.raised import Origin, Raised
from opcheck.model.spec import Spec, Tolerance
from opcheck.triage.changes import Change, Trait, changes
from opcheck.workers.execute import Executor

CALLS = 80  # about as many corner calls as the next run will make


def advice_on(cases: Sequence[Case], failed: Failed, conditions: Sequence[Change], executor: Executor) -> str:
    """The first that removes the failure from the cases that showed it, and from the spec's corners."""
    spec = executor.subject.spec
    if failed.raised and not (failed.fatal or failed.raised.in_backward or failed.raised.origin is Origin.TYPO):
        candidates = list(_on_an_exception(spec, failed.raised, conditions))
    elif isinstance(failed.evidence, Imprecise):
        candidates = [_on_precision(failed.evidence.tolerance)]
    else:  # what is by design holds on every call, though a write or a tie shows only on some
        shows_on_some = failed.kind == Wrong.MUTATION or failed.advice == EITHER_ROUNDING
        candidates = [failed.advice] if failed.advice and (not conditions or shows_on_some) else []
    return next((_text(spec, each) for each in candidates if _works(each, cases, failed, executor)), "")


def _text(spec: Spec, advice: Advice) -> str:
    value = advice.value
    if isinstance(value, Tolerance):
        fields = (f"{name}={given}" for name, given in vars(value).items() if given != getattr(Tolerance, name))
        option = f"tolerance=opcheck.Tolerance({', '.join(fields)})"
    else:
        option = f"{advice.option}={value!r}"
    if spec.address is None:
        return f"{advice.opening}, pass {option}."
    return f"{advice.opening}, give {f'{advice.in_a_spec} in the spec' if advice.in_a_spec else f'the spec {option}'}."


def _on_precision(wanted: Tolerance) -> Advice:
    """Only the fields that the user must give: the inference keeps its own."""
    fields = {name: getattr(wanted, name) for name in ("accumulator", "operands", "rtol", "atol")}
    return Advice("If that is by design", "tolerance", Tolerance(**fields))


def _on_an_exception(spec: Spec, raised: Raised, conditions: Sequence[Change]) -> Iterator[Advice]:
    """Ways to take each condition out of the domain, the one that leaves most in it first."""
    if raised.origin is Origin.STATEMENT:
        opening = "This looks like a deliberate refusal. To declare it"
    else:
        opening = "This looks like an accident, not a deliberate refusal. If it is a known limit"
    for condition in conditions:
        name = condition.argument
        match condition.family:
            case family if not isinstance(family, Family):
                if family == name:  # a scalar, or a tensor that is None
                    yield Advice(opening, "fixed", [name], f"{name} only its first choice")
            case Family.LAYOUT:
                for layouts in (["contiguous", "offset"], ["contiguous"]):
                    yield Advice(opening, "layouts", {name: layouts} if spec.address else layouts, f"{name} {layouts=}")
            case Family.DTYPE:
                yield Advice(opening, "dtypes", [spec.dtypes[0]])
            case Family.EMPTY:
                yield Advice(opening, "min_size", 1, "each size min=1")
            case Family.SIZE:
                yield from _on_a_size(spec, opening, name)


def _on_a_size(spec: Spec, opening: str, name: str) -> Iterator[Advice]:
    usual = spec.example.sizes[name] if spec.example else spec.sizes[name].plain
    if not usual:
        return
    candidates: list[dict[str, Any]] = [{"min": 2}] if usual > 1 else []
    candidates += [{"multiple_of": step} for step in (2, 4, 8, 16, 32, 64) if usual % step == 0]
    for limits in [*candidates, {"max": usual}, {"choices": [usual]}]:
        [(key, value)] = limits.items()
        yield Advice(opening, "sizes", {name: limits}, f"the size {name} {key}={value}")


def _works(advice: Advice, cases: Sequence[Case], failed: Failed, executor: Executor) -> bool:
    changes = *executor.variant.changes, Overrides(**{advice.option: advice.value})
    executor = executor.under(replace(executor.variant, changes=changes))
    try:
        spec = executor.subject.spec
    except UsageError:  # it contradicts the spec's own limits
        return False
    # Shrinking may have left values on which an error looks smaller than it is.
    shown = [*cases, *(case.with_calls(*(refilled(spec, call) for call in case.calls)) for case in cases)]
    shown = [case for case in shown if all(admits(spec, call) for call in case.calls)]
    others = (cases[0].with_calls(call) for call in itertools.islice(corners(spec, 0), CALLS))
    outcomes = map(executor.run, itertools.chain(shown, others))
    return not any(isinstance(each, Failed) and (each.fatal or _is_alike(each, failed)) for each in outcomes)


def _is_alike(one: Failed, other: Failed) -> bool:
    if isinstance(other.evidence, Imprecise):  # a looser tolerance must leave no wrong value at all
        return isinstance(one.evidence, Mismatch)
    return one.kind == other.kind and (not one.raised or not other.raised or one.raised.where == other.raised.where)


def advice_on_values(spec: Spec, example: Case, run: RunCase) -> str:
    """For a fault that is on every drawn call, but not on the example."""
    redrawings = (change for change in changes(spec, {}, example) if change.trait is Trait.VALUES)
    names = " or ".join(each.argument for each in redrawings if isinstance(run(each.undo(example)), Failed))
    where = f" in {names}" if names else ""
    return f"Your example passes, but fails with other values{where}. Look for a property that only the example has."
