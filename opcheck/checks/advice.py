"""Advice: how to declare that a failure is by design. The engine tries it, and gives only advice that works."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opcheck.inputs.overrides import Overrides
from opcheck.model.findings import Condition
from opcheck.model.kinds import Family
from opcheck.model.raised import Raised
from opcheck.model.spec import Spec, Tolerance


@dataclass(frozen=True)
class Advice:
    text: str
    change: Overrides  # what following it does to the spec


def declare(spec: Spec, opening: str, option: str, value: Any, field: str = "", owner: str = "") -> Advice:
    """An `option` of `opcheck.check` for an inferred spec. For one that is written out, a `field` of its `owner`."""
    if spec.address is None:
        line = f"pass {option}={value!r}"
    elif field:
        line = f"give {owner} {field} in the spec"
    else:
        line = f"give the spec {option}={value!r}"
    return Advice(f"{opening}, {line}.", Overrides(**{option: value}))


def on_refusal(spec: Spec, raised: Raised, conditions: Sequence[Condition]) -> Iterator[Advice]:
    """Ways to take each condition out of the domain, the one that leaves most in it first."""
    if raised.deliberate:
        opening = "This looks like a deliberate refusal. To declare it"
    else:
        opening = "This looks like an accident, not a deliberate refusal. If it is a known limit"
    for condition in conditions:
        name = condition.argument
        match condition.family:
            case Family.LAYOUT:
                for layouts in (["contiguous", "offset"], ["contiguous"]):
                    own = {name: layouts} if spec.address else layouts
                    yield declare(spec, opening, "layouts", own, f"layouts={layouts}", name)
            case Family.DTYPE:
                yield declare(spec, opening, "dtypes", [spec.dtypes[0]])
            case Family.EMPTY:
                yield declare(spec, opening, "min_size", 1, "min=1", "each size")
            case Family.SIZE:
                yield from _on_a_size(spec, opening, name)
            case family if family == name:  # a scalar, or a tensor that is None
                yield declare(spec, opening, "fixed", [name], "only its first choice", name)


def _on_a_size(spec: Spec, opening: str, name: str) -> Iterator[Advice]:
    usual = spec.example.sizes[name] if spec.example else spec.sizes[name].plain
    if not usual:
        return
    candidates: list[dict[str, Any]] = [{"min": 2}] if usual > 1 else []
    candidates += [{"multiple_of": step} for step in (2, 4, 8, 16, 32, 64) if usual % step == 0]
    for limits in [*candidates, {"max": usual}, {"choices": [usual]}]:
        [(key, value)] = limits.items()
        yield declare(spec, opening, "sizes", {name: limits}, f"{key}={value}", f"the size {name}")


def on_precision(spec: Spec, wanted: Tolerance) -> Advice:
    """Only the fields that the user must give: the inference keeps its own."""
    names = [
        name
        for name in ("accumulator", "operands", "rtol", "atol")
        if getattr(wanted, name) != getattr(Tolerance, name)
    ]
    fields = {name: getattr(wanted, name) for name in names}
    option = f"tolerance=opcheck.Tolerance({', '.join(f'{name}={value}' for name, value in fields.items())})"
    line = f"give the spec {option}" if spec.address else f"pass {option}"
    return Advice(f"If that is by design, {line}.", Overrides(tolerance=Tolerance(**fields)))
