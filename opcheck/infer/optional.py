"""What a short reference takes by accident, and so needs the op's evidence: broadcasts, None, and sparse formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.case import FORMATS, Call, Sparse
from opcheck.domain import Formula, OneOf, SparseTensor, Tensor
from opcheck.infer.draft import Draft, Loosening
from opcheck.infer.probes import Handling
from opcheck.inputs.simplest import Structure

MOST_SHAPES = 8  # tried for an argument that the example leaves out


def infer_broadcasts(draft: Draft) -> None:
    # With an output buffer, one input keeps its full shape, or the buffer would be too large.
    full = [name for name, param in draft.tensors.items() if not param.mutated][:1] if draft.prober.mutated else []
    unknown: dict[tuple[str, int], Handling] = {}  # the broadcasts that the op has not shown to know
    for name, param in draft.free_tensors.items():
        if type(param) is Tensor and name not in full and not param.mutated and name not in draft.floors:
            param = _with_ones_grown(draft, name)
            found = _handling_of_broadcasts(draft, name)
            # An op that is right on one broadcast means them all, apart from those on which it raises or reads too far.
            least = Handling.WRONG if Handling.RIGHT in found.values() else Handling.RIGHT
            known = {*param.broadcast, *(dim for dim, handling in found.items() if handling >= least)}
            draft.tensors[name] = param.but(broadcast=sorted(known))
            unknown |= {(name, dim): handling for dim, handling in found.items() if dim not in known}

    # What the op refuses is a limit, and says nothing about the others.
    _keep_unbroadcast(draft, {place: how for place, how in unknown.items() if how is not Handling.REFUSES})
    _keep_unbroadcast(draft, {place: how for place, how in unknown.items() if how is Handling.REFUSES})


def _keep_unbroadcast(draft: Draft, unknown: dict[tuple[str, int], Handling]) -> None:
    def apply(looser: Draft) -> None:
        for name, dim in unknown:
            looser.tensors[name] = looser.tensors[name].but(broadcast=[*looser.tensors[name].broadcast, dim])

    def witnesses(looser: Draft) -> list[Call]:
        return [_broadcast_call(looser, *each) for each in worst_first]

    # One that is wrong in silence is a fault only if the op reads none of the others too far.
    from_the_last = reversed(unknown)  # a user is likelier to broadcast a later argument
    if worst_first := sorted(from_the_last, key=lambda each: unknown[each] or Handling.RIGHT):
        draft.loosenings.append(Loosening(worst_first[0][0], "not broadcast", apply, witnesses, Handling.WRONG))


def _sizes_above_one(draft: Draft) -> dict[str, int]:
    return {size.name: size.nearest(2) for size in draft.sizes.values() if size.plain is not None and size.plain < 2}


def _with_ones_grown(draft: Draft, name: str) -> Tensor:
    """A 1 in the example may stand for the size that it is broadcast against."""
    param = draft.tensors[name]
    widest = max(draft.free_tensors.values(), key=lambda each: len(each.dims)).dims
    given = [dim for dim in widest if not any(size.optional and size.plain is None for size in dim.sizes)]
    for index, dim in enumerate(param.dims):
        if dim != Formula.of(1) or (param.pattern and index == len(param.dims) - 1):
            continue
        from_the_end = len(param.dims) - index
        for against in dict.fromkeys([*given[-from_the_end:][:1], *given[index : index + 1]]):
            call = draft.call(_sizes_above_one(draft), {name: _grown(param, index, against)})
            if against.factors and draft.prober.is_valid(call):
                _grow_or_keep_a_one(draft, name, index, against, call)
                param = draft.tensors[name]
                break
    return param


def _grow_or_keep_a_one(draft: Draft, name: str, index: int, against: Formula, alone: Call) -> None:
    """Tensors of one shape, such as tables of sines and of cosines, are meant to grow together if at all."""
    alike = [other for other, param in draft.free_tensors.items() if param.dims == draft.tensors[name].dims]

    def grow(looser: Draft, names: Sequence[str] = alike) -> None:
        for each in names:
            looser.tensors[each] = _grown(looser.tensors[each], index, against.with_sizes(looser.sizes))

    def witnesses(looser: Draft) -> list[Call]:
        return [looser.call(_sizes_above_one(looser))]

    place = f"{name}.shape[{index - len(draft.tensors[name].dims)}]"
    loosening = Loosening(place, "1", grow, witnesses)
    if draft.handling(alone) is Handling.RIGHT:
        grow(draft, [name])
    elif name == alike[0]:
        together = draft.handling(*witnesses(draft.loosened(loosening)))
        if together is not Handling.RIGHT and _is_a_batch_of_one(draft, name, index):
            grow(draft)
        elif together is not Handling.RIGHT:
            draft.loosenings.append(loosening)


def _grown(param: Tensor, index: int, dim: Formula) -> Tensor:
    return param.but(*param.dims[:index], dim, *param.dims[index + 1 :], broadcast=[*param.broadcast, index])


def _is_a_batch_of_one(draft: Draft, name: str, index: int) -> bool:
    """Plain test data has those. Beside a 1 elsewhere, as in a scale for each row, a leading 1 is meant too."""
    shapes = [tensor.shape for tensor in draft.example.call.tensors.values() if tensor.numel > 1]
    own = draft.example.call.tensors[name]
    is_leading = index == len(draft.tensors[name].dims) - len(own.shape)
    return is_leading and own.numel > 1 and draft.prober.has_reference and not any(1 in shape[1:] for shape in shapes)


def _broadcast_call(draft: Draft, name: str, index: int) -> Call:
    param = draft.tensors[name]
    sizes = _sizes_above_one(draft) | {size.name: 2 for size in param.dims[index].sizes if size.plain is None}
    return draft.call(sizes, {name: param}, broadcast=[index])


def _handling_of_broadcasts(draft: Draft, name: str) -> dict[int, Handling]:
    """For each dimension in which the reference broadcasts the tensor."""
    param = draft.tensors[name]
    others = {dim for other, each in draft.tensors.items() if other != name for dim in each.dims}
    found = {}
    for index, dim in enumerate(param.dims[:-1] if param.pattern else param.dims):
        if dim.factors and dim in others and index not in param.broadcast:
            call = _broadcast_call(draft, name, index)
            # A true broadcast gives what its copies would. Otherwise the others' surplus was merely ignored.
            tensor = call.tensors[name]
            full = tensor.with_values(tensor.tensor().expand(param.shape(call.sizes)))
            if draft.prober.ask(call, call.with_inputs({name: full})).same == (True,):
                found[index] = draft.prober.handling(call)
    return found


def infer_optional(draft: Draft, fixed: Sequence[str]) -> None:
    """Tensors that may be None, and values for the arguments that are None in the example."""
    prober, plain = draft.prober, draft.call()
    needed = {name for computed in (*draft.computed.values(), *draft.floors.values()) for name in computed.of}
    for name, param in [*draft.tensors.items()][1:]:
        if not param.mutated and name not in (*needed, *draft.computed, *draft.floors):
            if prober.ask(plain.with_inputs({name: None})).accepted:
                _allow_none(draft, name)
    for name, leaf in draft.example.leaves.items():
        if leaf is None and name not in fixed:
            _give_a_value(draft, plain, name)


def _allow_none(draft: Draft, name: str) -> None:
    """If that is the default, or the op seems to know it. To need an argument is no assumption."""
    is_the_default = draft.example.default_of(name) == [None] and draft.prober.has_reference
    if is_the_default or draft.prober.handling(draft.call().with_inputs({name: None})) >= Handling.WRONG:
        draft.tensors[name] = draft.tensors[name].but(optional=True)


def _give_a_value(draft: Draft, plain: Call, name: str) -> None:
    """The first value that changes the reference's result, and on which the op is right. Or else only wrong."""
    usual, wrong = draft.prober.ask(plain), None
    for param in _guesses(draft, usual.shapes[:1]):
        if isinstance(param, Tensor):
            call = draft.call(tensors={name: param})
        else:
            call = plain.with_inputs({name: param.choices[1]})
        answer = draft.prober.ask(call, plain)
        if answer.accepted and answer.finite and not answer.mutates and answer.same == (False,):
            if isinstance(param, Tensor) and answer.shapes != usual.shapes:
                continue
            handling = draft.prober.handling(call)
            if handling is Handling.RIGHT:
                _add(draft, name, param)
                return
            wrong = wrong or (param if handling is Handling.WRONG else None)
    if wrong:
        _add(draft, name, wrong)


def _add(draft: Draft, name: str, param: Tensor | OneOf) -> None:
    if isinstance(param, Tensor):
        draft.tensors[name] = param
    else:
        draft.scalars[name] = param


def _guesses(draft: Draft, result: Sequence[torch.Size]) -> Iterator[Tensor | OneOf]:
    """A bias or a weight has one of the sizes, and a residual or a mask has the shape of an input or of the result."""
    tensors = [param for param in draft.free_tensors.values() if param.dims and not param.absent]
    sizes = {name: size.plain for name, size in draft.sizes.items()}
    dims = [dim for param in tensors for dim in reversed(param.dims) if dim.value(sizes) is not None]
    shapes = [(dim,) for dim in dims] + [param.dims for param in tensors]
    by_value = {dim.value(sizes): dim for dim in reversed(dims)}
    shapes += [tuple(by_value[size] for size in shape) for shape in result if {*shape} <= by_value.keys()]
    for dtype in ((), torch.bool):
        for shape in [*dict.fromkeys(shapes)][:MOST_SHAPES]:
            yield Tensor(*shape, dtype=dtype, absent=True)
    yield OneOf(None, 0.5, 2.0)
    yield OneOf(None, 2, 1, 7)


def infer_sparse_formats(draft: Draft) -> None:
    for name, param in draft.tensors.items():
        if isinstance(param, SparseTensor) and isinstance(example := draft.example.call.inputs[name], Sparse):

            def takes(name: str = name, **structure: Any) -> bool:
                call = draft.call(tensors={name: draft.tensors[name]}, structure=Structure(**structure))
                return draft.prober.ask(call).accepted and draft.prober.handling(call) >= Handling.WRONG

            is_matrix = len(example.shape) - example.dense_dims >= 2
            formats = [example.format, *(f for f in FORMATS if f != example.format and is_matrix and takes(format=f))]
            dtypes = dict.fromkeys([example.index_dtype, torch.int64, torch.int32])
            index_dtypes = [d for d in dtypes if d == example.index_dtype or takes(format=formats[-1], index_dtype=d)]
            draft.tensors[name] = param.but(formats=formats, index_dtypes=index_dtypes)
