"""For a finding that may be by design, the one line that declares it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from opcheck.case import Case, Dense
from opcheck.engine.triggers import Trigger
from opcheck.outcome import Failed, Mismatch
from opcheck.spec import Spec
from opcheck.tensors import widen


def advice(spec: Spec, case: Case, failed: Failed, triggers: Sequence[Trigger]) -> str:
    if failed.raised and not failed.fatal and case.check in ("dense", "layout"):
        verdict = (
            "This looks like a deliberate refusal. To declare it"
            if failed.raised.deliberate
            else "This looks like an accident, not a deliberate refusal. If it is a known limit"
        )
        line = next(filter(None, (_declaration(spec, case, trigger) for trigger in triggers)), None)
        return f"{verdict}, {line or 'make the reference raise on such input too'}."
    if failed.kind == "mutation" and "schema" not in failed.message and case.check == "schema":
        return "If that is meant, " + _line(spec, "mutated=[NAME]", "mutated=True", "that tensor") + "."
    if case.check == "state" and len(case.calls) == 1:
        return f"If the op is meant to be random, {_line(spec, 'random=True')}."
    if isinstance(evidence := failed.evidence, Mismatch) and failed.kind == "values":
        got, expected = widen(evidence.got.tensor()), widen(evidence.expected.tensor())
        if case.check == "grad" and not got.any():
            name = evidence.name.removeprefix("gradient of ")
            return (
                f"If {name} is meant to get no gradient, "
                + _line(spec, f"no_grad=[{name!r}]", "grad=False", name)
                + "."
            )
        if case.check == "dense" and got.dtype == torch.int64 and any(t.family == "values" for t in triggers):
            return "Ties are held to the reference's order, unless it comes from torch.topk or an unstable sort."
        close = got.dtype == torch.float64 and (got - expected).abs().max() <= 4e-3 * expected.abs().max() < math.inf
        if case.check == "dense" and close and evidence.got.dtype.itemsize > 2:
            return (
                "The error is small. For a kernel that approximates, or uses TF32, "
                + _line(spec, "tolerance=opcheck.Tolerance(accumulator=torch.float16)")
                + "."
            )
    return ""


def _line(spec: Spec, option: str, field: str = "", owner: str = "") -> str:
    """An option of `opcheck.check` for an inferred spec, and a field for one that is written out."""
    if spec.address is None:
        return f"pass {option}"
    return f"give {owner} {field} in the spec" if field else f"give the spec {option}"


def _declaration(spec: Spec, case: Case, trigger: Trigger) -> str | None:
    name, call = trigger.argument, case.call
    match trigger.family:
        case "layout":
            aligned = isinstance(tensor := call.tensors[name], Dense) and tensor.traits == ("offset",)
            layouts = ["contiguous"] if aligned else ["contiguous", "offset"]
            return _line(spec, f"layouts={layouts}", f"layouts={layouts}", name) + " (contiguous inputs only)"
        case "dtype":
            return _line(spec, f"dtypes=[{spec.dtypes[0]}]") + ", with any other dtypes that the op takes"
        case "values":
            return _line(spec, 'values=["normal"]', 'values=["normal"]', name)
        case "empty":
            return _line(spec, "min_size=1", "min=1", f"the size {name}")
        case "size":
            plain = spec.sizes[name].plain
            return _line(spec, f"sizes={{{name!r}: {plain}}}", "tighter limits", f"the size {name}") + (
                ", or limits such as {'multiple_of': 8} in place of that value"
                if spec.address is None and plain
                else ""
            )
    return _line(spec, f"fixed=[{name!r}]", "fewer choices", name) if name else None
