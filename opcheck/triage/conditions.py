"""What it takes for a case to fail: the ways in which it differs from the simplest call, and which of them matter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import torch

from opcheck.case import Call, Case, Dense, Sparse
from opcheck.case.call import Sizes
from opcheck.case.dense import Transform, dtype_name
from opcheck.case.values import integer_range
from opcheck.checks.base import Check, RunCase
from opcheck.domain import Formula, SparseTensor, Tensor
from opcheck.inputs import edits
from opcheck.inputs.edits import Edit
from opcheck.inputs.simplest import tensor_input
from opcheck.model.findings import RANK, Condition
from opcheck.model.kinds import Family, SkipKind
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, widen

TensorEdit = Callable[[Dense | Sparse, Sizes], Dense | Sparse]

# Each with its topic. One fault is seldom about two of those.
_SPECIAL_VALUES: dict[str, tuple[Transform, str]] = {
    "NaN": (torch.isnan, "NaN"),
    "an infinity": (torch.isinf, "large"),
    "large values": (lambda values: values.abs() >= 64, "large"),  # a few squares of these overflow float16
    "tiny values": (lambda values: (values != 0) & (values.abs() < 1e-3), "small"),  # an epsilon begins to matter
    "zeros": (lambda values: values == 0, "small"),
}
_SHOWN = "holds the values shown"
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
    simpler = _without_incidentals(spec, check, case, run)
    needed: list[Condition] = []
    untried = [each for each in suspects(spec, check, simpler) if simpler is case or not each.phrase.endswith(_SHOWN)]
    # A suspect may be needed, or may be free to go, only once a later one has gone. So there is a second round.
    for _ in range(2):
        before, undecided = simpler, []
        for suspect in untried:
            if any(_says_as_much(other, suspect) for other in needed):
                continue
            if (candidate := suspect.undo(simpler)) == simpler:
                continue
            outcome = run(candidate)
            if isinstance(outcome, Passed) or (
                isinstance(outcome, Skipped) and outcome.kind is SkipKind.NOTHING_TO_VARY
            ):
                needed.append(suspect)
                continue
            simpler = candidate if isinstance(outcome, Failed) else simpler
            undecided.append(suspect)
        if simpler == before:
            break
        untried = undecided
    needed = [_with_other_arguments(spec, each, simpler, run) for each in needed]
    if check.depends_on_history(case) and not isinstance(run(simpler.with_calls(simpler.call)), Failed):
        # Values and sizes that merely differ from the earlier call's are not the point.
        needed = [condition for condition in needed if condition.family not in (Family.VALUES, Family.SIZE)]
        needed.append(Condition(Family.HISTORY, "it follows the earlier call shown", lambda case: case))
    return needed


def _says_as_much(needed: Condition, suspect: Condition) -> bool:
    """As "x holds NaN" does for "x holds the values shown", and an empty batch for there being one."""
    return needed.argument == suspect.argument and needed.family in (suspect.family, Family.EMPTY)


def _without_incidentals(spec: Spec, check: Check, case: Case, run: RunCase) -> Case:
    """Shrinking leaves sizes and values at the edge of failing, where each alone looks needed and none is."""
    sizes = [suspect for suspect in suspects(spec, check, case) if suspect.family == Family.SIZE]
    resized = functools.reduce(lambda simpler, suspect: suspect.undo(simpler), sizes, case)
    starts = [resized] if resized == case else [resized, case]  # a size may be needed where the values are not
    for start in starts if len(case.calls) == 1 else ():
        redrawn = start.with_calls(edits.refilled(spec, start.call))
        if redrawn != case and isinstance(run(redrawn), Failed):
            return redrawn
    return case


def _with_other_arguments(spec: Spec, condition: Condition, case: Case, run: RunCase) -> Condition:
    """An op that fails alike on the same layout of other tensors has one fault, and not one for each."""
    tensor = case.call.inputs.get(condition.argument)
    if condition.family != Family.LAYOUT or not isinstance(tensor, Dense):
        return condition
    passing, names = condition.undo(case), {condition.argument}
    for name, other in passing.call.tensors.items():
        layout, allowed = tensor.layout.fitted(len(other.shape)), spec.tensors[name].usable_layouts
        if name in names or not isinstance(other, Dense) or not {*layout.names(len(other.shape))} <= {*allowed}:
            continue
        call = passing.call.with_inputs({name: other.with_layout(layout)})
        if isinstance(run(passing.with_calls(*passing.calls[:-1], call)), Failed):
            names.add(name)
    return replace(condition, avoid=partial(_with_simplest_layouts, spec, names), topics=frozenset(names))


def _with_simplest_layouts(spec: Spec, names: Collection[str], call: Call) -> Call:
    tensors = call.tensors.items()
    return call.with_inputs({n: edits.in_simplest_layout(spec.tensors[n], t) for n, t in tensors if n in names})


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
            if spec.tensors[name].absent:
                yield _suspect(name, f"{name} is given", partial(Call.with_inputs, changes={name: None}), argument=name)
            yield from _structure_suspects(spec, call, name)
            yield from _value_suspects(spec, call, name)
        elif not spec.tensors[name].absent:
            yield _suspect(name, f"{name} is None", partial(_with_tensor_given, spec, name), argument=name)
    yield from _dtype_suspects(spec, call)
    yield from _size_suspects(spec, call)


def _suspect(family: str, phrase: str, undo: Edit, avoid: Edit | None = None, argument: str = "") -> Condition:
    def undo_all(case: Case) -> Case:
        return case.with_calls(*map(undo, case.calls))

    topics = frozenset([argument] if family in (Family.LAYOUT, Family.SIZE) else [])
    return Condition(family, phrase, undo_all, avoid or undo, argument, topics)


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
    if inexact(values) and not param.pattern:
        for what, (is_special, topic) in _SPECIAL_VALUES.items():
            if is_special(values).any():
                undo, avoid = partial(_redrawn_where, is_special, param), partial(_without_values, spec, topic)
                suspect = _tensor_suspect(name, Family.VALUES, f"holds {what}", undo, avoid)
                yield replace(suspect, topics=frozenset([topic]))
    # These say too little to tell one fault from another.
    topics, avoid = frozenset(topic for _, topic in _SPECIAL_VALUES.values()), partial(edits.refilled, spec)
    if not param.pattern and not values.is_complex() and values.dtype != torch.bool and _repeats(values).any():
        suspect = _tensor_suspect(name, Family.VALUES, "holds repeated values", partial(_distinct, param), avoid)
        yield replace(suspect, topics=topics, is_vague=True)
    suspect = _tensor_suspect(name, Family.VALUES, _SHOWN, partial(_redrawn, param), avoid)
    yield replace(suspect, topics=topics, is_vague=True)


def _redrawn(param: Tensor, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
    return edits.refilled_input(param, tensor, sizes, "normal", 1)


def _redrawn_where(is_special: Transform, param: Tensor, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
    old = widen(tensor.tensor())
    if not is_special(old).any():
        return tensor
    scale = torch.where(old == 0, 0.02, 1.0)  # what stands in for a zero must not become the largest value
    new = widen(_redrawn(param, tensor, sizes).tensor())
    return tensor.with_values(torch.where(is_special(old), new * scale, old).to(tensor.dtype))


def _without_values(spec: Spec, topic: str, call: Call) -> Call:
    for name, tensor in call.tensors.items():
        for is_special, own_topic in _SPECIAL_VALUES.values():
            if own_topic == topic and inexact(tensor.dtype) and not spec.tensors[name].pattern:
                tensor = _redrawn_where(is_special, spec.tensors[name], tensor, call.sizes)
        call = call.with_inputs({name: tensor})
    return call


def _repeats(values: torch.Tensor) -> torch.Tensor:
    """Where a value stands that has stood before."""
    ordered, order = values.flatten().double().sort(stable=True)
    again = torch.zeros(values.numel(), dtype=torch.bool)
    again[order[1:]] = ordered.diff() == 0
    return again.view(values.shape)


def _distinct(param: Tensor, tensor: Dense | Sparse, sizes: Sizes) -> Dense | Sparse:
    """The same values, with each repeat moved to a value nearby. It stays as it is where there are too few."""
    values = widen(tensor.tensor()).clone(memory_format=torch.contiguous_format)
    again = _repeats(values)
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
        undo = partial(edits.resized, spec, changes={name: size.plain})
        is_rank = size.plain is None or call.sizes[name] is None
        if call.sizes[name] == 0:
            filled = partial(edits.resized, spec, changes={name: size.plain or size.nearest(1)})
            yield _suspect(
                Family.EMPTY, _size_phrase(spec, call, name), filled, partial(_without_empty_sizes, spec), name
            )
        if is_rank:
            suspect = _suspect(Family.SIZE, _size_phrase(spec, call, name, as_rank=True), undo, argument=name)
            yield replace(suspect, topics=frozenset([RANK]))
        elif call.sizes[name]:
            yield _suspect(Family.SIZE, _size_phrase(spec, call, name), undo, argument=name)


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


def _size_phrase(spec: Spec, call: Call, name: str, as_rank: bool = False) -> str:
    """In terms of the first argument that has the size, since an inferred size's name means nothing to the user."""
    size, value = spec.sizes[name], call.sizes[name]
    if spec.params.get(name) == Formula.of(size):
        return f"{name} is {value}"
    places = [(argument, dim) for argument, param in spec.tensors.items() for dim in param.dims if size in dim.sizes]
    for argument, formula in sorted(places, key=lambda place: len(place[1].sizes)):
        if argument not in call.tensors:
            continue
        param = spec.tensors[argument]
        shape = call.tensors[argument].shape
        if as_rank:
            return f"{argument} has {len(shape)} dimensions"
        dim = param.present_dims(call.sizes).index(param.dims.index(formula))
        if shape[dim] == formula.value(call.sizes):  # or it is broadcast
            return f"{argument}.shape[{dim}] is {shape[dim]}"
    return f"{name} is {value}"
