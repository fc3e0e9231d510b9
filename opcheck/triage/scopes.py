"""The scope of a case, and the nearest one in which a fault shows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opcheck.case import Call, Case
from opcheck.checks.base import Check, RunCase
from opcheck.inputs.edits import refilled, resized
from opcheck.inputs.simplest import simplest_call
from opcheck.model.outcome import Failed
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.triage.changes import Change, changes


def examples_of(spec: Spec) -> list[Call]:
    """A written spec's example is its simplest call."""
    return spec.examples or [simplest_call(spec)]


def scope_of(spec: Spec, check: Check, case: Case) -> Scope:
    examples = examples_of(spec)
    scopes = [
        _farthest(change for change in changes(spec, check.options, case, False) if change.family in case.options)
    ]
    for call in case.calls:
        if call not in examples:
            found = list(changes(spec, {}, Case(case.check, (call,))))
            has_their_shapes = any(call.describe() == example.describe() for example in examples)
            is_extreme = _farthest(found) is Scope.EXTREME
            scopes.append(Scope.EXTREME if is_extreme else Scope.VALUES if has_their_shapes else Scope.BEYOND)
    return max(scopes, key=lambda scope: scope.distance)


def nearest_scope(spec: Spec, check: Check, seen: Sequence[Case], conditions: Sequence[Change], run: RunCase) -> Scope:
    """`seen` are the cases that have shown the fault, the smallest first."""
    scopes = [scope_of(spec, check, case) for case in seen]
    needed = _farthest(conditions)
    if conditions:  # then what else was extreme in those cases has been undone, and they still failed
        scopes.append(max(needed, Scope.BEYOND, key=lambda scope: scope.distance))
    nearest = min(scopes, key=lambda scope: scope.distance)
    if not Scope.VALUES.includes(needed) or len(seen[0].calls) > 1:
        return nearest if conditions or nearest is not Scope.EXTREME else Scope.BEYOND
    example = examples_of(spec)[0]
    for call in (example, refilled(spec, example), resized(spec, seen[0].call, example.sizes)):
        case = seen[0].with_calls(call)
        if not (scope := scope_of(spec, check, case)).includes(nearest) and isinstance(run(case), Failed):
            return scope
    return min(nearest, Scope.BEYOND, key=lambda scope: scope.distance)


def _farthest(some: Iterable[Change]) -> Scope:
    return max((change.scope for change in some), key=lambda scope: scope.distance, default=Scope.EXAMPLE)
