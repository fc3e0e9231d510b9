"""Cutting a huge call into slices, so that the tolerance rule's copies in float64 fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opcheck.case import Call, Dense
from opcheck.compare import Results
from opcheck.domain import Formula, Size
from opcheck.model.spec import Spec

SLICE_ELEMENTS = 2**21  # the rule holds some thirty copies, which is then half a gigabyte
FEW = 4


@dataclass(frozen=True)
class Slice:
    call: Call
    start: int
    length: int
    total: int

    def of_results(self, whole: Results, own: Results) -> Results | None:
        """This slice's part of results for the whole call. `own` has the shapes. None if they do not line up."""
        parts = {}
        for name, tensor in whole.items():
            shape = own[name].shape if name in own else ()
            dims = [dim for dim, sizes in enumerate(zip(shape, tensor.shape)) if sizes[0] != sizes[1]]
            if len(dims) != 1 or (shape[dims[0]], tensor.shape[dims[0]]) != (self.length, self.total):
                return None
            parts[name] = tensor.narrow(dims[0], self.start, self.length)
        return parts


def is_huge(call: Call) -> bool:
    return any(tensor.numel > 2 * SLICE_ELEMENTS for tensor in call.tensors.values())


def slices(spec: Spec, call: Call) -> Iterator[Slice]:
    """Along the outermost size of the largest tensor that is long enough."""
    name, largest = max(call.tensors.items(), key=lambda each: each[1].numel)
    count = math.ceil(largest.numel / SLICE_ELEMENTS)
    sizes = [size for dim in spec.tensors[name].dims for size in dim.sizes if (call.sizes[size.name] or 0) >= count]
    if size := next((size for size in sizes if _is_only_a_dimension(spec, call, size)), None):
        total = call.sizes[size.name] or 0
        step = math.ceil(total / count)
        for start in range(0, total, step):
            length = min(step, total - start)
            yield Slice(_narrowed(spec, call, size, start, length), start, length, total)


def around(spec: Spec, call: Call, size: Size, place: int) -> Call | None:
    """The call with only a few steps of one size, among which is `place`."""
    total, length = call.sizes[size.name] or 0, size.nearest(FEW)
    if length >= total or not _is_only_a_dimension(spec, call, size):
        return None
    return _narrowed(spec, call, size, min(place - place % length, total - length), length)


def _is_only_a_dimension(spec: Spec, call: Call, size: Size) -> bool:
    for name, param in spec.params.items():
        if isinstance(param, Formula) and size in param.sizes:
            return False
        uses = [each for each in getattr(param, "formulas", ()) if size in each.sizes]
        if uses and name in call.tensors:
            is_plain = uses == [Formula.of(size)] and uses[0] in spec.tensors[name].dims
            if not (is_plain and isinstance(call.tensors[name], Dense)):
                return False
    return True


def _narrowed(spec: Spec, call: Call, size: Size, start: int, length: int) -> Call:
    inputs = dict(call.inputs)
    for name, tensor in call.tensors.items():
        param = spec.tensors[name]
        if Formula.of(size) in param.dims:
            dim = param.present_dims(call.sizes).index(param.dims.index(Formula.of(size)))
            if tensor.shape[dim] > 1:  # or it is broadcast
                inputs[name] = Dense.of(tensor.tensor().narrow(dim, start, length).contiguous())
    return Call({**call.sizes, size.name: length}, inputs)
