"""Whether an exception is a limit of the op, or a fault. docs/check.md has the rule."""

from __future__ import annotations

from collections.abc import Iterator

from opcheck.case import Call, Case
from opcheck.checks.base import Check
from opcheck.inputs.edits import is_empty
from opcheck.inputs.simplest import simplest_call
from opcheck.inputs.sizes import simplest_sizes
from opcheck.model.endings import Fault, Skip
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec
from opcheck.support.tensors import bits
from opcheck.trial.trial import Trial


def is_refusal(raised: Raised, trial: Trial, check: Check, case: Case) -> bool:
    spec = trial.spec
    if not spec.inferred or not raised.is_clean:
        return False
    if raised.unbuildable or (raised.deliberate and not raised.in_backward):
        return True
    if any(is_empty(spec, call) for call in case.calls):
        return True
    if not raised.in_backward and _has_a_count_to_spare(trial):
        return True
    # An accident is a limit too where the op takes no call at all of that dtype, or of that rank.
    for call in case.calls:
        for plain in _plain_calls_like(spec, call, any_rank=not raised.in_backward):
            if _raises(Trial(spec, plain, trial.device), check if raised.in_backward else None):
                return True
    return False


def _has_a_count_to_spare(trial: Trial) -> bool:
    """Whether an integer is past what the reference uses of it, as k is in `x[:k]` of a shorter x.

    The reference then takes the call by accident. One that never depends on the integer shows nothing.
    """

    def is_spare(call: Call, name: str, value: int) -> bool:
        try:
            results = [
                Trial(trial.spec, call.with_inputs({name: v}), trial.device).expected for v in (value, value - 1)
            ]
        except Exception:
            return False
        return [*map(bits, results[0].values())] == [*map(bits, results[1].values())]

    for name, scalar in trial.spec.scalars.items() if trial.spec.reference else ():
        value, usual = trial.call.inputs[name], scalar.choices[0]
        if type(value) is int and type(usual) is int and value > 1 and is_spare(trial.call, name, value):
            if not is_spare(simplest_call(trial.spec), name, usual):
                return True
    return False


def _plain_calls_like(spec: Spec, call: Call, any_rank: bool) -> Iterator[Call]:
    """The simplest call with this one's dtypes, and with its ranks, where those are not the simplest."""
    simplest = simplest_call(spec)
    converted = {
        name: tensor.with_values(tensor.tensor().to(call.tensors[name].dtype))
        for name, tensor in simplest.tensors.items()
        if name in call.tensors and call.tensors[name].dtype != tensor.dtype
    }
    if converted:
        yield simplest.with_inputs(converted)
    sizes = simplest_sizes(spec)
    other_rank = {name: size for name, size in call.sizes.items() if (size is None) != (sizes[name] is None)}
    if other_rank and any_rank:
        yield simplest_call(spec, sizes | {name: size and 2 for name, size in other_rank.items()})


def _raises(trial: Trial, check: Check | None) -> bool:
    """Whether the op raises on a call, or in a check's plainest case of it."""
    try:
        trial.require_domain()
        if check:
            check.run(trial, Case(check.name, (trial.call,)))
        else:
            trial.invoke(trial.inputs())
    except (Fault, Skip):
        return False
    except Exception as error:
        return Raised.of(error).is_clean
    return False
