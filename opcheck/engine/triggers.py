"""What it takes for a case to fail: the ways in which it differs from a plain call, and which of them matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from opcheck.case import Call, Case, Dense, Sparse
from opcheck.case.call import Sizes
from opcheck.case.dense import Transform, dtype_name
from opcheck.domain import SparseTensor
from opcheck.spec import Spec
from opcheck.strategies import edits
from opcheck.strategies.inputs import tensor_input
from opcheck.tensors import inexact, widen

Edit = Callable[[Call], Call]

_SPECIAL_VALUES: dict[str, Transform] = {
    "NaN": torch.isnan,
    "an infinity": torch.isinf,
    "large values": lambda values: values.abs() >= 64,
    "tiny values": lambda values: (values != 0) & (values.abs() < 1e-3),
    "zeros": lambda values: values == 0,
}
_LAYOUT_PHRASES = {
    "channels_last": "is channels-last",
    "padded": "has padded rows",
    "stepped": "is sliced with a step",
    "offset": "has a storage offset",
    "expanded": "is expanded (stride 0)",
}
_OPTION_PHRASES = {
    "symbolic": "sizes are symbolic",
    "dynamic": "sizes are dynamic",
    "surround": "the op is compiled between other ops",
    "in_place": "an input is updated in place between calls",
    "interleaved": "another forward runs before the backward",
    "only": "only one input requires grad",
    "twice": "the backward runs a second time",
    "last_only": "only the last result's gradient is strided",
    "alone": "only one result gets a gradient",
    "conjugated": "complex inputs are lazy conjugates",
    "after_inference": "the first call was under inference_mode",
    "grad": "inputs require grad",
    "incoming": "the incoming gradient is {}",
    "mode": "the mode is {}",
}


@dataclass(frozen=True)
class Trigger:
    family: str  # two failures that need the same family are taken for one cause
    phrase: str
    undo: Callable[[Case], Case]  # removes it from this case
    avoid: Edit | None = None  # removes its whole family from any call
    argument: str = ""


def suspects(spec: Spec, case: Case) -> Iterator[Trigger]:
    """Each way in which the last call of a case is not plain."""
    call = case.call
    for option, value in case.options.items():
        if option in _OPTION_PHRASES:
            yield Trigger(option, _OPTION_PHRASES[option].format(value), partial(Case.without, option=option))
    for name, scalar in spec.scalars.items():
        if call.inputs[name] != scalar.choices[0]:
            plain = partial(Call.with_inputs, changes={name: scalar.choices[0]})
            yield _suspect(name, f"{name} is {call.inputs[name]!r}", plain, argument=name)
    for name in spec.tensors:
        if name in call.tensors:
            yield from _tensor_suspects(spec, call, name)
        else:
            yield _suspect(name, f"{name} is None", partial(_given, spec, name), argument=name)
    plain_dtypes = partial(edits.with_dtype, spec, dtype=spec.dtypes[0])
    if changed := [name for name, t in plain_dtypes(call).tensors.items() if t.dtype != call.tensors[name].dtype]:
        dtypes = " and ".join(dict.fromkeys(dtype_name(call.tensors[name].dtype) for name in changed))
        subject = "the dtype" if len(changed) == len(call.tensors) else ", ".join(changed)
        yield _suspect("dtype", f"{subject} is {dtypes}", plain_dtypes)
    for name, size in spec.sizes.items():
        if call.sizes[name] != size.plain:
            phrase, undo = _size_phrase(spec, call, name), partial(edits.resized, spec, changes={name: size.plain})
            empty = call.sizes[name] == 0
            yield _suspect(
                "empty" if empty else "size", phrase, undo, partial(_not_empty, spec) if empty else None, name
            )


def _suspect(family: str, phrase: str, undo: Edit, avoid: Edit | None = None, argument: str = "") -> Trigger:
    return Trigger(family, phrase, lambda case: case.with_calls(*map(undo, case.calls)), avoid or undo, argument)


def _tensor_suspects(spec: Spec, call: Call, name: str) -> Iterator[Trigger]:
    param, tensor = spec.tensors[name], call.tensors[name]

    def suspect(family: str, phrase: str, change: Callable[..., Dense | Sparse], avoid: Edit | None = None) -> Trigger:
        def undo(call: Call) -> Call:
            return call.with_inputs({name: change(call.tensors[name], call.sizes)}) if name in call.tensors else call

        return _suspect(family, f"{name} {phrase}", undo, avoid, name)

    def normal(each: Dense | Sparse, sizes: Sizes, where: Transform | None = None) -> Dense | Sparse:
        drawn = edits.refilled_input(param, each, sizes, "normal", 1)
        if where is None:
            return drawn
        old, new = widen(each.tensor()), widen(drawn.tensor())
        scale = torch.where(old == 0, 0.02, 1.0)  # what stands in for a zero must not become the largest value
        return each.with_values(torch.where(where(old), new * scale, old).to(each.dtype))

    if edits.plain_input(param, tensor) != tensor:
        avoid = partial(edits.with_plain_layouts, spec)
        yield suspect("layout", _layout_phrase(tensor), lambda each, _: edits.plain_input(param, each), avoid)
    if edits.broadcast_dims(param, tensor, call.sizes):
        yield _suspect(
            "broadcast", f"{name} is broadcast", partial(edits.without_broadcast, spec, name=name), None, name
        )
    if isinstance(tensor, Sparse) and isinstance(param, SparseTensor) and (phrase := _structure_phrase(tensor, param)):
        yield suspect("structure", phrase, lambda each, sizes: tensor_input(param, sizes, each.dtype))
    values, avoid = widen(tensor.tensor()), partial(edits.refilled, spec)
    for what, where in _SPECIAL_VALUES.items() if inexact(values) and not param.pattern else ():
        if where(values).any():
            yield suspect("values", f"holds {what}", partial(normal, where=where), avoid)
    nonzero = values[values != 0] if inexact(values) else values.flatten()
    repeats = not values.is_complex() and nonzero.unique().numel() < nonzero.numel()
    yield suspect("values", "holds repeated values" if repeats else "holds the values shown", normal, avoid)


def triggers(spec: Spec, case: Case, passes: Callable[[Case], bool | None]) -> list[Trigger]:
    """The suspects that the failure needs. `passes` gives None for a case outside the domain.

    Each suspect that is not needed stays undone, so the rest are the smallest difference from a passing input.
    """
    found: list[Trigger] = []
    plainer = case
    for trigger in suspects(spec, case):
        known = any((other.family, other.argument) == (trigger.family, trigger.argument) for other in found)
        if not known and (candidate := trigger.undo(plainer)) != plainer:
            if verdict := passes(candidate):
                found.append(trigger)
            elif verdict is not None:
                plainer = candidate
    if case.check == "state" and len(case.calls) > 1:
        # Values and sizes that merely differ from the earlier call's are not the point.
        found = [trigger for trigger in found if trigger.family not in ("values", "size")]
        found.append(Trigger("history", "it follows the earlier call shown", lambda case: case))
    return found


def _given(spec: Spec, name: str, call: Call) -> Call:
    param = spec.tensors[name]
    shared = [tensor.dtype for other, tensor in call.tensors.items() if not spec.tensors[other].dtype]
    dtype = (param.dtype or shared or spec.dtypes)[0]
    return call if name in call.tensors else call.with_inputs({name: tensor_input(param, call.sizes, dtype)})


def _not_empty(spec: Spec, call: Call) -> Call:
    return edits.resized(
        spec, call, {name: spec.sizes[name].nearest(1) for name in call.sizes if call.sizes[name] == 0}
    )


def _layout_phrase(tensor: Dense | Sparse) -> str:
    if isinstance(tensor, Sparse):
        strided = [trait for trait in tensor.traits if trait.endswith((" indices", " values")) and "int32" not in trait]
        return f"has {' and '.join(strided)}"
    return " and ".join(_LAYOUT_PHRASES.get(trait, f"is {trait}") for trait in tensor.traits)


def _structure_phrase(tensor: Sparse, param: SparseTensor) -> str:
    phrases = {
        "nnz 0": "stores no entry",
        "duplicate entries": "has duplicate entries",
        "uncoalesced": "is not coalesced",
        "int32 indices": "has int32 indices" if param.index_dtypes[0] != torch.int32 else "",
        tensor.format: f"is {tensor.format.upper()}" if tensor.format != param.formats[0] else "",
    }
    return next((phrase for trait, phrase in phrases.items() if phrase and trait in tensor.traits), "")


def _size_phrase(spec: Spec, call: Call, name: str) -> str:
    """In terms of the first argument that has the size, since an inferred size's name means nothing to the user."""
    size, value = spec.sizes[name], call.sizes[name]
    for argument, param in spec.tensors.items():
        uses = [index for index, dim in enumerate(param.dims) if size in dim.factors]
        if uses and argument in call.tensors:
            shape, present = call.tensors[argument].shape, param.present_dims(call.sizes)
            if value is None or (size.plain is None and value):
                return f"{argument} has {len(shape)} dimensions"
            return f"{argument}.shape[{present.index(uses[0])}] is {shape[present.index(uses[0])]}"
    return f"{name} is {value}"
