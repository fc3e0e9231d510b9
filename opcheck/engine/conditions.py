"""What it takes for a case to fail: the ways in which it differs from the simplest call, and which of them matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from opcheck.case import Call, Case, Dense, Sparse
from opcheck.case.call import Sizes
from opcheck.case.dense import Transform, dtype_name
from opcheck.checks.base import Check, RunCase
from opcheck.domain import SparseTensor
from opcheck.findings import Condition
from opcheck.kinds import Family, SkipKind
from opcheck.outcome import Failed, Passed
from opcheck.spec import Spec
from opcheck.strategies import edits
from opcheck.strategies.edits import Edit
from opcheck.strategies.inputs import tensor_input
from opcheck.tensors import inexact, widen

TensorEdit = Callable[[Dense | Sparse, Sizes], Dense | Sparse]

_SPECIAL_VALUES: dict[str, Transform] = {
    "NaN": torch.isnan,
    "an infinity": torch.isinf,
    "large values": lambda values: values.abs() >= 64,  # the sum of a few squares of these overflows float16
    "tiny values": lambda values: (values != 0) & (values.abs() < 1e-3),  # an epsilon begins to matter
    "zeros": lambda values: values == 0,
}
_LAYOUT_PHRASES = {
    "channels_last": "is channels-last",
    "padded": "has padded rows",
    "stepped": "is sliced with a step",
    "offset": "has a storage offset",
    "expanded": "is expanded (stride 0)",
}


def conditions_of(spec: Spec, check: Check, case: Case, run: RunCase) -> list[Condition]:
    """The suspects without which the case passes.

    Each suspect that is not needed stays undone, so the rest are the smallest difference from a passing input.
    """
    needed: list[Condition] = []
    simpler = case
    for suspect in suspects(spec, check, case):
        if any((other.family, other.argument) == (suspect.family, suspect.argument) for other in needed):
            continue
        candidate = suspect.undo(simpler)
        if candidate == simpler:
            continue
        outcome = run(candidate)
        if isinstance(outcome, Failed):
            simpler = candidate
        elif isinstance(outcome, Passed) or outcome.kind is SkipKind.NOTHING_TO_VARY:
            needed.append(suspect)
    if check.depends_on_history(case):
        # Values and sizes that merely differ from the earlier call's are not the point.
        needed = [condition for condition in needed if condition.family not in (Family.VALUES, Family.SIZE)]
        needed.append(Condition(Family.HISTORY, "it follows the earlier call shown", lambda case: case))
    return needed


def suspects(spec: Spec, check: Check, case: Case) -> Iterator[Condition]:
    """Each way in which a case, and its last call, are not the simplest."""
    call = case.call
    for option, value in case.options.items():
        if phrase := check.options[option].condition:
            yield Condition(option, phrase.format(value), partial(Case.without, option=option))
    for name, scalar in spec.scalars.items():
        if call.inputs[name] != scalar.choices[0]:
            undo = partial(Call.with_inputs, changes={name: scalar.choices[0]})
            yield _suspect(name, f"{name} is {call.inputs[name]!r}", undo, argument=name)
    for name in spec.tensors:
        if name in call.tensors:
            yield from _structure_suspects(spec, call, name)
            yield from _value_suspects(spec, call, name)
        else:
            yield _suspect(name, f"{name} is None", partial(_with_tensor_given, spec, name), argument=name)
    yield from _dtype_suspects(spec, call)
    yield from _size_suspects(spec, call)


def _suspect(family: str, phrase: str, undo: Edit, avoid: Edit | None = None, argument: str = "") -> Condition:
    return Condition(family, phrase, lambda case: case.with_calls(*map(undo, case.calls)), avoid or undo, argument)


def _tensor_suspect(name: str, family: Family, phrase: str, change: TensorEdit, avoid: Edit | None = None) -> Condition:
    def undo(call: Call) -> Call:
        if name not in call.tensors:
            return call
        return call.with_inputs({name: change(call.tensors[name], call.sizes)})

    return _suspect(family, f"{name} {phrase}", undo, avoid, name)


def _structure_suspects(spec: Spec, call: Call, name: str) -> Iterator[Condition]:
    param, tensor = spec.tensors[name], call.tensors[name]
    if edits.in_simplest_layout(param, tensor) != tensor:
        yield _tensor_suspect(
            name,
            Family.LAYOUT,
            _layout_phrase(tensor),
            lambda each, _: edits.in_simplest_layout(param, each),
            avoid=partial(edits.with_simplest_layouts, spec),
        )
    if edits.broadcast_dims(param, tensor, call.sizes):
        undo = partial(edits.without_broadcast, spec, name=name)
        yield _suspect(Family.BROADCAST, f"{name} is broadcast", undo, argument=name)
    if isinstance(tensor, Sparse) and isinstance(param, SparseTensor) and (phrase := _sparse_phrase(tensor, param)):
        yield _tensor_suspect(
            name, Family.STRUCTURE, phrase, lambda each, sizes: tensor_input(param, sizes, each.dtype)
        )


def _value_suspects(spec: Spec, call: Call, name: str) -> Iterator[Condition]:
    param, values = spec.tensors[name], widen(call.tensors[name].tensor())
    avoid = partial(edits.refilled, spec)

    def redrawn(tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
        return edits.refilled_input(param, tensor, sizes, "normal", 1)

    def redrawn_where(is_special: Transform, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
        old, new = widen(tensor.tensor()), widen(redrawn(tensor, sizes).tensor())
        scale = torch.where(old == 0, 0.02, 1.0)  # what stands in for a zero must not become the largest value
        return tensor.with_values(torch.where(is_special(old), new * scale, old).to(tensor.dtype))

    if inexact(values) and not param.pattern:
        for what, is_special in _SPECIAL_VALUES.items():
            if is_special(values).any():
                yield _tensor_suspect(name, Family.VALUES, f"holds {what}", partial(redrawn_where, is_special), avoid)
    nonzero = values[values != 0] if inexact(values) else values.flatten()
    repeats = not values.is_complex() and nonzero.unique().numel() < nonzero.numel()
    phrase = "holds repeated values" if repeats else "holds the values shown"
    yield _tensor_suspect(name, Family.VALUES, phrase, redrawn, avoid)


def _dtype_suspects(spec: Spec, call: Call) -> Iterator[Condition]:
    undo = partial(edits.with_dtype, spec, dtype=spec.dtypes[0])
    changed = [name for name, tensor in undo(call).tensors.items() if tensor.dtype != call.tensors[name].dtype]
    if changed:
        dtypes = " and ".join(dict.fromkeys(dtype_name(call.tensors[name].dtype) for name in changed))
        subject = "the dtype" if len(changed) == len(call.tensors) else ", ".join(changed)
        yield _suspect(Family.DTYPE, f"{subject} is {dtypes}", undo)


def _size_suspects(spec: Spec, call: Call) -> Iterator[Condition]:
    for name, size in spec.sizes.items():
        if call.sizes[name] == size.plain:
            continue
        phrase = _size_phrase(spec, call, name)
        undo = partial(edits.resized, spec, changes={name: size.plain})
        if call.sizes[name] == 0:
            yield _suspect(Family.EMPTY, phrase, undo, partial(_without_empty_sizes, spec), name)
        else:
            yield _suspect(Family.SIZE, phrase, undo, argument=name)


def _with_tensor_given(spec: Spec, name: str, call: Call) -> Call:
    if name in call.tensors:
        return call
    param = spec.tensors[name]
    shared = [tensor.dtype for other, tensor in call.tensors.items() if not spec.tensors[other].dtype]
    dtype = (param.dtype or shared or spec.dtypes)[0]
    return call.with_inputs({name: tensor_input(param, call.sizes, dtype)})


def _without_empty_sizes(spec: Spec, call: Call) -> Call:
    changes = {name: spec.sizes[name].nearest(1) for name, value in call.sizes.items() if value == 0}
    return edits.resized(spec, call, changes)


def _layout_phrase(tensor: Dense | Sparse) -> str:
    if isinstance(tensor, Sparse):
        strided = [trait for trait in tensor.traits if trait.endswith((" indices", " values")) and "int32" not in trait]
        return f"has {' and '.join(strided)}"
    return " and ".join(_LAYOUT_PHRASES.get(trait, f"is {trait}") for trait in tensor.traits)


def _sparse_phrase(tensor: Sparse, param: SparseTensor) -> str:
    if not tensor.entries:
        return "stores no entry"
    if len(set(tensor.entries)) < len(tensor.entries):
        return "has duplicate entries"
    if not tensor.coalesced:
        return "is not coalesced"
    if tensor.index_dtype == torch.int32 != param.index_dtypes[0]:
        return "has int32 indices"
    if tensor.format != param.formats[0]:
        return f"is {tensor.format.upper()}"
    return ""


def _size_phrase(spec: Spec, call: Call, name: str) -> str:
    """In terms of the first argument that has the size, since an inferred size's name means nothing to the user."""
    size, value = spec.sizes[name], call.sizes[name]
    for argument, param in spec.tensors.items():
        uses = [index for index, dim in enumerate(param.dims) if size in dim.factors]
        if not uses or argument not in call.tensors:
            continue
        shape = call.tensors[argument].shape
        if value is None or (size.plain is None and value):
            return f"{argument} has {len(shape)} dimensions"
        dim = param.present_dims(call.sizes).index(uses[0])
        return f"{argument}.shape[{dim}] is {shape[dim]}"
    return f"{name} is {value}"
