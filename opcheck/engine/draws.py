"""The calls of a search, in the order in which they run. Each part keeps within the scope that was asked for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from opcheck.case import Call, Case
from opcheck.case.values import FINITE
from opcheck.checks.registry import SCREEN
from opcheck.inputs.calls import sample
from opcheck.inputs.corners import corners
from opcheck.inputs.edits import refilled
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.triage.scopes import examples_of, scope_of


def fixed_calls(spec: Spec, scope: Scope, seed: int) -> Iterator[Call]:
    """The examples, and the calls that find the common faults on every seed."""
    if scope.includes(Scope.BEYOND):
        return itertools.chain(spec.examples, _within(scope, spec, corners(spec, seed % 2**32)))
    examples = examples_of(spec)
    variants = (12 * (seed % 2**32) + variant for variant in range(3))
    others = (refilled(spec, call, kind, variant) for variant in variants for kind in FINITE for call in examples)
    return itertools.chain(examples, _within(scope, spec, others) if scope is Scope.VALUES else ())


def random_calls(spec: Spec, scope: Scope, seed: int) -> Iterable[Call]:
    return _within(scope, spec, sample(spec, seed)) if scope.includes(Scope.BEYOND) else ()


def breaking_calls(spec: Spec, scope: Scope) -> Iterator[tuple[int, Call]]:
    """Each with the index of the one property that it breaks."""
    for index, each in enumerate(spec.properties if scope.includes(Scope.BEYOND) else ()):
        yield from ((index, call) for call in each.witnesses)


def _within(scope: Scope, spec: Spec, calls: Iterable[Call]) -> Iterable[Call]:
    if scope is Scope.EXTREME:
        return calls
    # A spec may allow next to nothing else, so a long row of misses ends the stream.
    judged = ((call, scope.includes(scope_of(spec, SCREEN, Case(SCREEN.name, (call,))))) for call in calls)
    batches = iter(lambda: [call for call, fits in itertools.islice(judged, 32) if fits], [])
    return itertools.chain.from_iterable(batches)
