"""Wording for the checks' advice: how to declare that something is by design."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from opcheck.case import Case, Dense
from opcheck.findings import Condition
from opcheck.kinds import Family
from opcheck.outcome import Mismatch, Raised
from opcheck.spec import Spec
from opcheck.tensors import widen

# TF32 keeps 10 bits of the mantissa. This is four of its rounding errors, relative to the largest element.
TF32_ERROR = 4e-3


def declare(spec: Spec, option: str, field: str = "", owner: str = "") -> str:
    """An `option` of `opcheck.check` for an inferred spec. For one that is written out, a `field` of its `owner`."""
    if spec.address is None:
        return f"pass {option}"
    if field:
        return f"give {owner} {field} in the spec"
    return f"give the spec {option}"


def on_refusal(spec: Spec, case: Case, raised: Raised, conditions: Sequence[Condition]) -> str:
    if raised.deliberate:
        opening = "This looks like a deliberate refusal. To declare it"
    else:
        opening = "This looks like an accident, not a deliberate refusal. If it is a known limit"
    for condition in conditions:
        if line := _leave_out(spec, case, condition):
            return f"{opening}, {line}."
    return f"{opening}, make the reference raise on such input too."


def on_wrong_values(spec: Spec, mismatch: Mismatch, conditions: Sequence[Condition]) -> str:
    got, expected = widen(mismatch.got.tensor()), widen(mismatch.expected.tensor())
    if got.dtype == torch.int64 and any(condition.family == Family.VALUES for condition in conditions):
        return "Ties are held to the reference's order, unless it comes from torch.topk or an unstable sort."
    is_single_or_double = got.dtype == torch.float64 and mismatch.got.dtype.itemsize > 2
    if is_single_or_double and (got - expected).abs().max() <= TF32_ERROR * expected.abs().max() < math.inf:
        line = declare(spec, "tolerance=opcheck.Tolerance(accumulator=torch.float16)")
        return f"The error is small. For a kernel that approximates, or uses TF32, {line}."
    return ""


def _leave_out(spec: Spec, case: Case, condition: Condition) -> str:
    """How to take a condition out of the domain."""
    name = condition.argument
    match condition.family:
        case Family.LAYOUT:
            tensor = case.call.tensors[name]
            needs_alignment = isinstance(tensor, Dense) and tensor.traits == ("offset",)
            layouts = ["contiguous"] if needs_alignment else ["contiguous", "offset"]
            return declare(spec, f"layouts={layouts}", f"layouts={layouts}", name) + " (contiguous inputs only)"
        case Family.DTYPE:
            return declare(spec, f"dtypes=[{spec.dtypes[0]}]") + ", with any other dtypes that the op takes"
        case Family.VALUES:
            return declare(spec, 'values=["normal"]', 'values=["normal"]', name)
        case Family.EMPTY:
            return declare(spec, "min_size=1", "min=1", f"the size {name}")
        case Family.SIZE:
            simplest = spec.sizes[name].plain
            line = declare(spec, f"sizes={{{name!r}: {simplest}}}", "tighter limits", f"the size {name}")
            if spec.address is None and simplest:
                line += ", or limits such as {'multiple_of': 8} in place of that value"
            return line
    return declare(spec, f"fixed=[{name!r}]", "fewer choices", name) if name else ""
