"""What it takes for a case to fail: the ways in which it differs from a plain call, and which of them matter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from opcheck.case import Call, Case, Dense, Sparse
from opcheck.case.dense import dtype_name
from opcheck.domain import SparseTensor
from opcheck.spec import Spec
from opcheck.strategies import edits
from opcheck.strategies.inputs import tensor_input
from opcheck.tensors import inexact, widen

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
    "grad": "inputs require grad",
    "incoming": "the incoming gradient is {}",
    "mode": "the mode is {}",
}


@dataclass(frozen=True)
class Trigger:
    family: str  # two failures that need the same family are taken for one cause
    phrase: str
    undo: Callable[[Case], Case]  # removes it from this case
    avoid: Callable[[Call], Call] | None = None  # removes its whole family from any call
    argument: str = ""


def suspects(spec: Spec, case: Case) -> Iterator[Trigger]:
    """Each way in which the last call of a case is not plain."""
    call = case.call

    def suspect(
        family: str,
        phrase: str,
        undo: Callable[[Call], Call],
        avoid: Callable[[Call], Call] | None = None,
        argument: str = "",
    ) -> Trigger:
        return Trigger(family, phrase, lambda case: case.with_calls(*map(undo, case.calls)), avoid or undo, argument)

    for name, tensor in call.tensors.items():
        param = spec.tensors[name]
        if edits.plain_input(param, tensor) != tensor:
            undo = _on_input(name, lambda each, _, param=param: edits.plain_input(param, each))  # type: ignore[misc]
            yield suspect(
                "layout", _layout_phrase(name, tensor), undo, functools.partial(edits.with_plain_layouts, spec), name
            )
        if edits.broadcast_dims(param, tensor, call.sizes):
            yield suspect(
                "broadcast",
                f"{name} is broadcast",
                functools.partial(edits.without_broadcast, spec, name=name),
                argument=name,
            )
        if (
            isinstance(tensor, Sparse)
            and isinstance(param, SparseTensor)
            and (phrase := _structure_phrase(tensor, param))
        ):
            undo = _on_input(name, lambda each, call, param=param: tensor_input(param, call.sizes, each.dtype))  # type: ignore[misc]
            yield suspect("structure", f"{name} {phrase}", undo, argument=name)
        undo = _on_input(
            name, lambda each, call, param=param: edits.refilled_input(param, each, call.sizes, "normal", 1)
        )  # type: ignore[misc]
        yield suspect(
            "values", f"{name} holds {_values_phrase(tensor)}", undo, functools.partial(edits.refilled, spec), name
        )
    plain_dtypes = functools.partial(edits.with_dtype, spec, dtype=spec.dtypes[0])
    if changed := [
        name for name, tensor in plain_dtypes(call).tensors.items() if tensor.dtype != call.tensors[name].dtype
    ]:
        dtypes = " and ".join(dict.fromkeys(dtype_name(call.tensors[name].dtype) for name in changed))
        subject = "the dtype" if len(changed) == len(call.tensors) else ", ".join(changed)
        yield suspect("dtype", f"{subject} is {dtypes}", plain_dtypes)
    for name, param in spec.tensors.items():
        if call.inputs[name] is None:
            yield suspect(name, f"{name} is None", functools.partial(_given, spec, name), argument=name)
    for name, scalar in spec.scalars.items():
        if call.inputs[name] != scalar.choices[0]:
            plain = functools.partial(Call.with_inputs, changes={name: scalar.choices[0]})
            yield suspect(name, f"{name} is {call.inputs[name]!r}", plain, argument=name)
    for name, size in spec.sizes.items():
        if (value := call.sizes[name]) != size.plain:
            undo = functools.partial(edits.resized, spec, changes={name: size.plain})
            if value == 0:
                yield suspect("empty", _size_phrase(spec, call, name), undo, functools.partial(_not_empty, spec), name)
            else:
                yield suspect("size", _size_phrase(spec, call, name), undo, argument=name)
    for option, value in case.options.items():
        if option in _OPTION_PHRASES:
            yield Trigger(option, _OPTION_PHRASES[option].format(value), functools.partial(Case.without, option=option))


def triggers(spec: Spec, case: Case, passes: Callable[[Case], bool]) -> list[Trigger]:
    """The suspects without which the case passes."""
    found = [trigger for trigger in suspects(spec, case) if passes(trigger.undo(case))]
    if not found:  # each of several sizes may be enough alone
        sizes = [trigger for trigger in suspects(spec, case) if trigger.family in ("size", "empty")]
        if sizes and passes(functools.reduce(lambda case, trigger: trigger.undo(case), sizes, case)):
            found = [trigger for trigger in sizes if trigger.family == "empty"] or sizes
    if case.check == "state" and len(case.calls) > 1:
        # Values and sizes that merely differ from the earlier call's are not the point.
        found = [trigger for trigger in found if trigger.family not in ("values", "size")]
        found.append(Trigger("history", "it follows the earlier call shown", lambda case: case))
    return found


def _on_input(name: str, change: Callable[[Dense | Sparse, Call], Dense | Sparse]) -> Callable[[Call], Call]:
    return lambda call: call.with_inputs({name: change(call.tensors[name], call)}) if name in call.tensors else call


def _given(spec: Spec, name: str, call: Call) -> Call:
    param = spec.tensors[name]
    shared = [tensor.dtype for other, tensor in call.tensors.items() if not spec.tensors[other].dtype]
    dtype = (param.dtype or shared or spec.dtypes)[0]
    return call if name in call.tensors else call.with_inputs({name: tensor_input(param, call.sizes, dtype)})


def _not_empty(spec: Spec, call: Call) -> Call:
    return edits.resized(
        spec, call, {name: spec.sizes[name].nearest(1) for name in call.sizes if call.sizes[name] == 0}
    )


def _layout_phrase(name: str, tensor: Dense | Sparse) -> str:
    if isinstance(tensor, Sparse):
        strided = [trait for trait in tensor.traits if trait.endswith((" indices", " values")) and "int32" not in trait]
        return f"{name} has {' and '.join(strided)}"
    return f"{name} " + " and ".join(_LAYOUT_PHRASES.get(trait, f"is {trait}") for trait in tensor.traits)


def _structure_phrase(tensor: Sparse, param: SparseTensor) -> str:
    phrases = {
        "nnz 0": "stores no entry",
        "duplicate entries": "has duplicate entries",
        "uncoalesced": "is not coalesced",
        "int32 indices": "has int32 indices" if param.index_dtypes[0] != torch.int32 else "",
        tensor.format: f"is {tensor.format.upper()}" if tensor.format != param.formats[0] else "",
    }
    return next((phrase for trait, phrase in phrases.items() if phrase and trait in tensor.traits), "")


def _values_phrase(tensor: Dense | Sparse) -> str:
    values = widen(tensor.tensor()).flatten()
    sizes = values.abs() if inexact(values) else values.double().abs()
    phrases = {
        "NaN": values.isnan().any(),
        "an infinity": values.isinf().any(),
        "large values": inexact(values) and (sizes >= 64).any(),
        "tiny values": inexact(values) and ((sizes > 0) & (sizes < 1e-3)).any(),
        "zeros": inexact(values) and (sizes == 0).any(),
        "repeated values": not values.is_complex() and values.unique().numel() < values.numel(),
    }
    return next((phrase for phrase, holds in phrases.items() if holds), "the values shown")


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
