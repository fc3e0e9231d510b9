"""What a check is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opcheck.case import Call, Case
from opcheck.outcome import Failed
from opcheck.spec import Spec
from opcheck.tensors import inexact, widen

if TYPE_CHECKING:
    from opcheck.checks.trial import Trial
    from opcheck.source.script import Script

Options = Mapping[str, str | int | bool]


class Fault(AssertionError):
    """The op is wrong. Raised by a check, and by the repro script that embeds the check's code."""

    def __init__(self, kind: str, message: str, evidence: Any = None) -> None:
        super().__init__(message)
        self.kind, self.evidence = kind, evidence


class Skip(Exception):
    """The check does not apply, for the reason given."""


class Outside(Skip):
    """The input is outside the op's domain."""


@dataclass(frozen=True)
class Effort:
    examples: int  # drawn calls
    graphs: int  # calls to compile; 0 without `compile`


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Trial, Case], None]  # passes by returning
    repro: Callable[[Script, Case, Failed], str]  # the body of a standalone script
    needs: tuple[str, ...] = ()  # where one of these fails on a call, this check would only repeat it
    # A cheap check runs on each call as it is drawn: this gives its options for the nth call, or None to sit out.
    on_each: Callable[[int, Call], Options | None] | None = None
    # A costly check runs afterwards, on cases that it makes from the calls that passed.
    afterwards: Callable[[Spec, Sequence[Call], Effort], Iterable[Case]] | None = None
    group: str = ""  # checks of one group can see the same cause; by default the check's own name


def always(index: int, call: Call) -> Options:
    return {}


def most_varied(spec: Spec, calls: Sequence[Call]) -> Iterator[Call]:
    """Each next call is the one with most traits that no earlier one had."""

    def traits(call: Call) -> set[Any]:
        found: set[Any] = {(name, repr(call.inputs[name])) for name in spec.scalars}
        for name, tensor in call.tensors.items():
            found |= {(name, trait) for trait in tensor.traits} | {tensor.dtype, (name, len(tensor.shape))}
            # Twice the weight: reordered dimensions are the one layout that a compiler keeps between ops.
            found |= {(name, trait, "again") for trait in tensor.traits if trait in ("transposed", "permuted")}
        return found | {
            (name, min(size, 2), size % 8 == 0, size > 100) for name, size in call.sizes.items() if size is not None
        }

    remaining = [(call, traits(call)) for call in calls]
    seen: set[Any] = set()
    while remaining:
        call, own = remaining.pop(max(range(len(remaining)), key=lambda index: len(remaining[index][1] - seen)))
        seen = own if own <= seen else seen | own
        yield call


def is_tame(call: Call, limit: float = 64) -> bool:
    """Whether a call is non-empty, with finite and moderate values."""
    tensors = call.tensors.values()
    return all(t.numel and (not inexact(t.dtype) or bool((widen(t.tensor()).abs() <= limit).all())) for t in tensors)
