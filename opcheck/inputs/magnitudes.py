"""Calls whose values are as large as the example's.

Drawn values are about 1. But with scales of 1 for int8 weights, a wrong bias is lost in the rounding of their sum.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from opcheck.case import Call, Dense
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, widen

ALIKE = 8  # the factor within which two magnitudes are
SAMPLES = 1000


def with_the_examples_magnitudes(spec: Spec, calls: Iterable[Call]) -> Iterator[Call]:
    """Those of the calls that this changes."""
    shown = {name: t for name, t in spec.example.tensors.items() if _may_be_scaled(spec, name)} if spec.example else {}
    wanted = {name: _magnitude(tensor.tensor()) for name, tensor in shown.items()}
    for call in calls:
        scaled = {}
        for name, magnitude in wanted.items():
            tensor = call.inputs[name]
            if isinstance(tensor, Dense) and tensor.dtype == shown[name].dtype and not 1 / ALIKE < magnitude < ALIKE:
                if magnitude and (own := _magnitude(tensor.tensor())):
                    scaled[name] = tensor.with_values((widen(tensor.tensor()) * (magnitude / own)).to(tensor.dtype))
        if scaled:
            yield call.with_inputs(scaled)


def _may_be_scaled(spec: Spec, name: str) -> bool:
    assert spec.example is not None
    param, dtype = spec.tensors[name], spec.example.tensors[name].dtype
    has_no_range = not (param.low or param.high or param.pattern)
    return name in spec.plain_tensors and has_no_range and inexact(dtype) and dtype.itemsize > 1


def _magnitude(values: torch.Tensor) -> float:
    """The median of some of them, or 0 if that is not finite."""
    some = values.flatten()[:: values.numel() // SAMPLES + 1]
    return float(widen(some).abs().median().nan_to_num(0, 0, 0)) if some.numel() else 0
