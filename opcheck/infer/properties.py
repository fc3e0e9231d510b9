"""Trying the op without each thing that the examples show. What it does not do without becomes a property.

The search breaks each property in a few calls, and judges whatever goes wrong there: see `triage/assumptions.py`.
"""

from __future__ import annotations

from dataclasses import replace

from opcheck.case import Call
from opcheck.infer.draft import Draft, Loosening
from opcheck.infer.others import as_call
from opcheck.infer.probes import Handling
from opcheck.inputs.edits import admits_inputs
from opcheck.inputs.overrides import Overrides
from opcheck.model.properties import Property
from opcheck.model.spec import Spec

MOST_WITNESSES = 3  # of one property, in the search

Kept = list[tuple[Loosening, list[Call]]]  # each with its witnesses, the one that went wrong first


def try_loosenings(draft: Draft) -> Kept:
    """Loosen the draft wherever another example calls for it, or the op does well enough on every witness."""
    kept: Kept = []
    prober = draft.prober
    for loosening in draft.loosenings:
        looser = draft.loosened(loosening)
        if any(as_call(looser, other) and not as_call(draft, other) for other in draft.others):
            loosening.apply(draft)
            continue
        witnesses = loosening.witnesses(looser)
        valid = [call for call in witnesses if prober.is_valid(call)]
        failed, wrong = _tried(draft, valid, loosening.least)
        is_shown = valid and not failed and (len(valid) == len(witnesses) or not loosening.needs_every_witness)
        if is_shown and loosening.may_be_dropped:
            loosening.apply(draft)
            draft.suspects += wrong
        elif valid and not is_shown:
            kept.append((loosening, sorted(valid, key=lambda call: call is not failed)[:MOST_WITNESSES]))
    return kept


def _tried(draft: Draft, witnesses: list[Call], least: Handling) -> tuple[Call | None, list[Call]]:
    """The first on which the op does too badly, if any, and those before it on which it is wrong."""
    wrong: list[Call] = []
    for call in witnesses:
        if (handling := draft.handling(call)) < least:
            return call, wrong
        wrong += [call] * (handling is Handling.WRONG)
    return None, wrong


def suspects_of(draft: Draft, spec: Spec, overrides: Overrides) -> list[Call]:
    """The draws might never come back to such a call."""
    return _as_calls_of(spec, draft, draft.suspects, overrides)


def properties_of(draft: Draft, kept: Kept, overrides: Overrides) -> list[Property]:
    """What the user has ruled out is never tried."""
    spec, found = overrides.applied(draft.spec()), []
    for loosening, witnesses in kept:
        looser_draft = draft.loosened(loosening)
        looser = replace(overrides, sizes=_known(overrides, looser_draft)).applied(looser_draft.spec())
        params = {name: param for name, param in looser.params.items() if param != spec.params.get(name)}
        calls = _as_calls_of(looser, looser_draft, witnesses, overrides)
        if params and calls:
            found.append(Property(loosening.subject, loosening.predicate, params, calls))
    return found


def _as_calls_of(spec: Spec, draft: Draft, probes: list[Call], overrides: Overrides) -> list[Call]:
    calls = [draft.as_call_of(spec, call) for call in probes]
    return [call for call in calls if admits_inputs(spec, call) and _has_the_given_sizes(call, overrides)]


def _known(overrides: Overrides, draft: Draft) -> dict[str, int]:
    return {name: limits for name, limits in overrides.sizes.items() if name in draft.sizes}  # type: ignore[misc]


def _has_the_given_sizes(call: Call, overrides: Overrides) -> bool:
    return all(call.sizes.get(name) == size for name, size in overrides.sizes.items() if isinstance(size, int))
