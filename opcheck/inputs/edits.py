"""Changes to a call that keep it valid for its spec. Shrinking, diagnosis and call sequences are made of these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from opcheck.case import CONTIGUOUS, Call, Dense, Fill, Input, Sparse
from opcheck.case.call import Sizes
from opcheck.case.dense import Transform
from opcheck.case.values import TOTALLING_PATTERNS, integer_range
from opcheck.domain import Formula, OneOf, Tensor
from opcheck.inputs.simplest import Structure, simplest_call, simplest_layout, tensor_input
from opcheck.inputs.sizes import bounded, simplest_sizes
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, widen

Edit = Callable[[Call], Call]


def elements(call: Call) -> int:
    return sum(tensor.numel for tensor in call.tensors.values())


def is_empty(spec: Spec, call: Call) -> bool:
    """Whether some tensor has no elements, which it has in the simplest call."""
    simplest = simplest_sizes(spec)
    return any(not t.numel and math.prod(spec.tensors[name].shape(simplest)) for name, t in call.tensors.items())


def broadcast_dims(param: Tensor, tensor: Dense | Sparse, sizes: Sizes) -> list[int]:
    dims = zip(param.present_dims(sizes), param.shape(sizes), tensor.shape)
    return [index for index, full, actual in dims if index in param.broadcast and actual == 1 != full]


def without_broadcast(spec: Spec, call: Call, name: str) -> Call:
    """The same values, spelled out along the dimensions in which a tensor was broadcast."""
    if not isinstance(tensor := call.inputs[name], Dense):
        return call
    return call.with_inputs({name: tensor.with_values(tensor.tensor().expand(spec.tensors[name].shape(call.sizes)))})


def in_simplest_layout(param: Tensor, tensor: Dense | Sparse) -> Dense | Sparse:
    """The same values in the parameter's simplest layout."""
    if isinstance(tensor, Sparse):
        return replace(tensor, values=tensor.values.with_layout(CONTIGUOUS), index_layout=CONTIGUOUS)
    return tensor.with_layout(simplest_layout(param, len(tensor.shape)))


def with_simplest_layouts(spec: Spec, call: Call) -> Call:
    return call.with_inputs(
        {name: in_simplest_layout(spec.tensors[name], tensor) for name, tensor in call.tensors.items()}
    )


def refilled_input(param: Tensor, tensor: Dense | Sparse, sizes: Sizes, kind: str, seed: int) -> Dense | Sparse:
    if isinstance(tensor, Sparse):
        return replace(tensor, values=replace(tensor.values, values=param.fill(sizes, kind, seed)))
    broadcast = broadcast_dims(param, tensor, sizes)
    return tensor_input(param, sizes, tensor.dtype, kind, seed, tensor.layout, broadcast)


def refilled(spec: Spec, call: Call, kind: str = "normal", seed: int = 0) -> Call:
    """The same shapes and layouts with other values."""
    return call.with_inputs(
        {
            name: refilled_input(spec.tensors[name], tensor, call.sizes, kind, seed + 12 * index)
            for index, (name, tensor) in enumerate(call.tensors.items())
        }
    )


def redrawn(param: Tensor, position: int, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
    """`position` is the tensor's in the call. Two that got the same values would hide a fault, as in a difference."""
    return refilled_input(param, tensor, sizes, "normal", 1 + 12 * position)


def redrawn_where(
    is_special: Transform, param: Tensor, position: int, tensor: Dense | Sparse, sizes: Sizes
) -> Dense | Sparse:
    old = widen(tensor.tensor())
    if not is_special(old).any():
        return tensor
    new = widen(redrawn(param, position, tensor, sizes).tensor())
    if inexact(old):
        is_free = param.low is None and param.high is None
        # Zeros stay equal, since a fault may need only that. And they must not become the largest values.
        new = torch.where(old == 0, new.flatten()[0] * (0.02 if is_free else 1), new)
    else:
        new = torch.where(is_special(new), new.max(), new)
    return tensor.with_values(torch.where(is_special(old), new, old).to(tensor.dtype))


def repeats(values: torch.Tensor) -> torch.Tensor:
    """Where a value stands that has stood before."""
    ordered, order = values.flatten().double().sort(stable=True)
    again = torch.zeros(values.numel(), dtype=torch.bool)
    again[order[1:]] = ordered.diff() == 0
    return again.view(values.shape)


def without_repeats(param: Tensor, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
    """The same values, with each repeat moved to a value nearby. It stays as it is where there are too few."""
    values = widen(tensor.tensor()).clone(memory_format=torch.contiguous_format)
    again = repeats(values)
    if inexact(values):
        steps = again.flatten().cumsum(0).view(values.shape) * again
        values *= 1 - 4 * torch.finfo(tensor.dtype).eps * steps
    else:
        low, high = integer_range(param.fill(sizes, "normal", 0), tensor.dtype)
        candidates = torch.arange(low, min(high, low + 2 * values.numel()) + 1)
        unused = candidates[~torch.isin(candidates, values.long())][: int(again.sum())]
        if len(unused) < again.sum():
            return tensor
        values[again] = unused.to(values.dtype)
    return tensor.with_values(values.to(tensor.dtype))


def with_tensor_given(spec: Spec, name: str, call: Call) -> Call:
    if name in call.tensors:
        return call
    param = spec.tensors[name]
    shared = [tensor.dtype for other, tensor in call.tensors.items() if not spec.tensors[other].dtype]
    return call.with_inputs({name: tensor_input(param, call.sizes, (param.dtype or shared or spec.dtypes)[0])})


def conformed(spec: Spec, looser: Spec, call: Call) -> Call:
    """The call of `spec` that is nearest to one of a looser spec. Only what the two disagree on is drawn anew."""
    wanted = {name: call.sizes.get(name, size.plain) for name, size in spec.sizes.items()}
    sizes = bounded(
        spec, {n: size if spec.sizes[n].allows(size) else spec.sizes[n].plain for n, size in wanted.items()}
    )
    inputs = dict(simplest_call(spec, sizes).inputs)
    for name, param in spec.params.items():
        given, plain = call.inputs.get(name), inputs[name]
        if isinstance(param, Tensor):
            fits = param == looser.params.get(name) and param.shape(sizes) == param.shape(call.sizes)
        else:
            fits = isinstance(param, OneOf) and given in param.choices
        if fits:
            inputs[name] = given
        elif isinstance(plain, Dense) and isinstance(given, Dense):
            inputs[name] = plain.with_layout(given.layout.fitted(len(plain.shape)))
    return Call(sizes, inputs)


def without_empty_segments(param: Tensor, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
    """Each gets one element of the longest. It is the same tensor if there is none, or too few elements."""
    if param.pattern not in TOTALLING_PATTERNS or len(tensor.shape) != 1:
        return tensor
    values = tensor.tensor().long()
    start = values[:1] if param.pattern == "offsets" else values.new_zeros(1)
    ends = {"offsets": values[1:], "ends": values, "lengths": values.cumsum(0)}[str(param.pattern)]
    lengths = ends.diff(prepend=start)
    if lengths.all() or lengths.sum() < len(lengths):
        return tensor
    for empty in (lengths == 0).nonzero():
        lengths[lengths.argmax()] -= 1
        lengths[empty] = 1
    ends = start + lengths.cumsum(0)
    filled = {"offsets": torch.cat([start, ends]), "ends": ends, "lengths": lengths}[str(param.pattern)]
    return tensor.with_values(filled.to(tensor.dtype))


def jittered(spec: Spec, call: Call, names: Sequence[str], seed: int) -> Call:
    """Some tensors moved a little: magnitudes stay, while ties and exact zeros go."""
    generator, changes = torch.Generator().manual_seed(seed), dict[str, Input]()
    for name in names:
        tensor, fill = call.tensors[name], spec.tensors[name].fill(call.sizes, "normal", 0)
        if spec.tensors[name].pattern is None:
            values = widen(tensor.tensor())
            moved = values + (values.abs() + 1) * 0.1 * torch.randn(values.shape, generator=generator)
            if fill.low is not None or fill.high is not None:
                moved = torch.where(moved == moved.clamp(fill.low, fill.high), moved, values)
            if isinstance(tensor, Dense):
                changes[name] = Dense.of(moved.to(tensor.dtype), replace(tensor.layout, expanded=()))
            else:
                changes[name] = tensor.with_values(moved.to(tensor.dtype))
    return call.with_inputs(changes)


def with_dtype(spec: Spec, call: Call, dtype: torch.dtype) -> Call:
    """Tensors that share the spec's dtype take `dtype`; the others take their own first one."""
    changes: dict[str, Input] = {}
    for name, tensor in call.tensors.items():
        target = (spec.tensors[name].dtype or [dtype])[0]
        if target != tensor.dtype:
            changes[name] = tensor.with_values(tensor.tensor().to(target))
    return call.with_inputs(changes)


def resized(spec: Spec, call: Call, changes: Sizes, from_end: bool = False) -> Call:
    """Tensors are cropped or repeated, so that the values that matter to a fault stay."""
    sizes = bounded(spec, {**call.sizes, **changes})
    inputs = dict(call.inputs)
    for name, param in spec.params.items():
        value = inputs[name]
        if isinstance(param, Formula):
            inputs[name] = param.value(sizes)
        elif isinstance(param, Tensor) and isinstance(value, Dense | Sparse):
            if any(formula.value(sizes) != formula.value(call.sizes) for formula in param.formulas):
                inputs[name] = _resized_input(param, value, call.sizes, sizes, from_end)
    return Call(sizes, inputs)


def _resized_input(param: Tensor, tensor: Dense | Sparse, old: Sizes, new: Sizes, from_end: bool) -> Dense | Sparse:
    broadcast = broadcast_dims(param, tensor, old)
    before = dict(zip(param.present_dims(old), tensor.shape))
    after = dict(zip(param.present_dims(new), param.shape(new, broadcast)))
    if isinstance(tensor, Sparse):
        return _resized_sparse(param, tensor, before, after, new, from_end)
    if not tensor.numel or param.pattern not in (None, "two_four", "sorted", "whole"):
        fill = tensor.values if isinstance(tensor.values, Fill) else Fill()
        return tensor_input(param, new, tensor.dtype, fill.kind, fill.seed, tensor.layout, broadcast)
    values = tensor.tensor().reshape([before.get(index, 1) for index in range(len(param.dims))])
    for index in range(len(param.dims)):
        values = _window(values, index, after.get(index, 1), from_end)
    values = values.reshape(tuple(after.values()))
    fill = param.fill(new, "normal", 0)
    if not inexact(values) and values.dtype != torch.bool and (fill.low is not None or fill.high is not None):
        low, high = integer_range(fill, values.dtype)
        bounds = None if fill.low is None else low, None if fill.high is None else high
        clamped = values.long().clamp(*bounds).to(values.dtype)
        values = clamped if param.sentinel is None else torch.where(values == param.sentinel, values, clamped)
    return Dense.of(values.sort(-1).values if param.pattern == "sorted" else values, tensor.layout)


def _window(values: torch.Tensor, dim: int, size: int, from_end: bool) -> torch.Tensor:
    present = values.shape[dim]
    if size <= present:
        return values.narrow(dim, present - size if from_end else 0, size)
    return torch.cat([values] * -(-size // present), dim).narrow(dim, 0, size)


def _resized_sparse(
    param: Tensor, tensor: Sparse, before: dict[int, int], after: dict[int, int], sizes: Sizes, from_end: bool
) -> Dense | Sparse:
    target = replace(tensor, shape=tuple(after.values()))
    if not (tensor.numel and target.divisible and after.keys() <= before.keys()):
        structure = Structure(tensor.format, index_dtype=tensor.index_dtype, index_layout=tensor.index_layout)
        return tensor_input(param, sizes, tensor.dtype, layout=tensor.values.layout, structure=structure)
    limits = dict(zip(after, target.grid))
    starts = {dim: max(size - limits.get(dim, 1), 0) * from_end for dim, size in zip(before, tensor.grid)}
    entries, rows = [], []
    for row, entry in enumerate(tensor.entries):
        moved = {dim: index - starts[dim] for dim, index in zip(before, entry)}
        if all(0 <= index < limits.get(dim, 1) for dim, index in moved.items()):
            entries.append(tuple(index for dim, index in moved.items() if dim in after))
            rows.append(row)
    values = tensor.tensor()[rows]
    for dim, size in enumerate(target.entry_shape, 1):
        values = _window(values, dim, size, from_end)
    return target.with_entries(entries, values)


def admits(spec: Spec, call: Call) -> bool:
    """Whether the spec could have drawn a call, its values aside. A saved call may predate a change to the spec."""
    if call.sizes.keys() != spec.sizes.keys():
        return False
    for name, size in spec.sizes.items():  # an example may be past the caps for drawing
        if not size.allows(call.sizes[name]) and all(call.sizes[name] != each.sizes[name] for each in spec.examples):
            return False
    return admits_inputs(spec, call)


def admits_inputs(spec: Spec, call: Call) -> bool:
    def fits(param: Tensor, tensor: Dense | Sparse) -> bool:
        stored = tensor.values if isinstance(tensor, Sparse) else tensor
        return (
            tensor.shape == param.shape(call.sizes, broadcast_dims(param, tensor, call.sizes))
            and tensor.dtype in (param.dtype or spec.dtypes)
            and {*stored.traits} <= {*param.usable_layouts, "contiguous"}
        )

    scalars = (call.inputs[name] in param.choices for name, param in spec.params.items() if isinstance(param, OneOf))
    return all(scalars) and all(fits(spec.tensors[name], tensor) for name, tensor in call.tensors.items())
