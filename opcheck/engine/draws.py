"""The calls of a search, in the order in which they run. Each part keeps within the scope that was asked for."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from opcheck.case import Call, Case
from opcheck.case.values import FINITE
from opcheck.checks.registry import DENSE
from opcheck.inputs.corners import corners
from opcheck.inputs.edits import refilled
from opcheck.inputs.magnitudes import with_the_examples_magnitudes
from opcheck.model.scope import Scope
from opcheck.model.spec import Spec
from opcheck.triage.scopes import examples_of, scope_of

MOST_PATH_CALLS = 48
MOST_SCALED_CALLS = 12


def fixed_calls(spec: Spec, scope: Scope, seed: int) -> Iterator[Call]:
    """The examples, and the calls that find the common faults on every seed."""
    if scope.includes(Scope.BEYOND):
        drawn = corners(spec, seed % 2**32)  # the first is the simplest call
        with_suspects = itertools.chain(itertools.islice(drawn, 1), spec.suspects, drawn)
        return itertools.chain(spec.examples, _within(scope, spec, with_suspects))
    examples = examples_of(spec)
    variants = (12 * (seed % 2**32) + variant for variant in range(3))
    others = (refilled(spec, call, kind, variant) for variant in variants for kind in FINITE for call in examples)
    return itertools.chain(examples, _within(scope, spec, others) if scope is Scope.VALUES else ())


def random_calls(spec: Spec, scope: Scope, seed: int) -> Iterable[Call]:
    from opcheck.inputs.calls import sample  # a worker starts sooner without Hypothesis, and draws nothing

    return _within(scope, spec, sample(spec, seed)) if scope.includes(Scope.BEYOND) else ()


def path_calls(spec: Spec, scope: Scope, proposed: Iterable[Call]) -> list[Call]:
    """Of those that a survey has proposed."""
    calls = list(itertools.islice(_within(scope, spec, iter(proposed)), MOST_PATH_CALLS))
    return [*calls, *with_the_examples_magnitudes(spec, calls[:MOST_SCALED_CALLS])]


def breaking_calls(spec: Spec, scope: Scope) -> Iterator[tuple[int, Call]]:
    """Each with the index of the one property that it breaks."""
    for index, each in enumerate(spec.properties if scope.includes(Scope.BEYOND) else ()):
        yield from ((index, call) for call in each.witnesses)


class Refusals:
    """What the reference has refused. A call with a trait that it has often refused, and never taken, is not run."""

    OFTEN = 6

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.refused: Counter[Hashable] = Counter()
        self.taken: set[Hashable] = set()

    def add(self, call: Call, is_taken: bool) -> None:
        if is_taken:
            self.taken |= self._traits(call)
        elif self.taken:  # until then, nothing tells the cause from the rest
            self.refused.update(self._traits(call))

    def rule_out(self, call: Call) -> bool:
        return any(self.refused[trait] >= self.OFTEN for trait in self._traits(call) - self.taken)

    def _traits(self, call: Call) -> set[Hashable]:
        """Sizes count by their order of magnitude, and by which of two is the smaller."""
        sizes = {name: size for name, size in call.sizes.items() if size is not None}
        traits: set[Hashable] = {(name, size.bit_length()) for name, size in sizes.items()}
        traits |= {(one, "<", other) for one, other in itertools.permutations(sizes, 2) if sizes[one] < sizes[other]}
        traits |= {(name, "=", repr(call.inputs[name])) for name in self.spec.scalars}
        return traits | {(name, tensor.dtype, len(tensor.shape)) for name, tensor in call.tensors.items()}


def _within(scope: Scope, spec: Spec, calls: Iterable[Call]) -> Iterable[Call]:
    if scope is Scope.EXTREME:
        return calls
    # A spec may allow next to nothing else, so a long row of misses ends the stream.
    judged = ((call, scope.includes(scope_of(spec, DENSE, Case(DENSE.name, (call,))))) for call in calls)
    batches = iter(lambda: [call for call, fits in itertools.islice(judged, 32) if fits], [])
    return itertools.chain.from_iterable(batches)
