"""What a short reference takes by accident, and so needs the op's evidence: broadcasts, None, and sparse formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.case import FORMATS, Call, Sparse
from opcheck.domain import Formula, OneOf, SparseTensor, Tensor
from opcheck.infer.draft import Draft
from opcheck.infer.probes import Handling
from opcheck.inputs.simplest import Structure

MOST_SHAPES = 8  # tried for an argument that the example leaves out


def infer_broadcasts(draft: Draft) -> None:
    # With an output buffer, one input keeps its full shape, or the buffer would be too large.
    full = [name for name, param in draft.tensors.items() if not param.mutated][:1] if draft.prober.mutated else []
    for name, param in draft.free_tensors.items():
        if type(param) is Tensor and name not in full and not param.mutated and name not in draft.floors:
            widened, ones = _without_ones(draft, name)
            draft.tensors[name] = widened
            draft.tensors[name] = widened.but(broadcast=sorted({*ones, *_broadcastable(draft, name)}))


def _sizes_above_one(draft: Draft) -> dict[str, int]:
    return {size.name: size.nearest(2) for size in draft.sizes.values() if size.plain is not None and size.plain < 2}


def _without_ones(draft: Draft, name: str) -> tuple[Tensor, list[int]]:
    """A 1 in the example may stand for the size that it is broadcast against. Returns those dimensions too."""
    param, ones = draft.tensors[name], list[int]()
    widest = max(draft.free_tensors.values(), key=lambda each: len(each.dims)).dims
    given = [dim for dim in widest if not any(size.optional and size.plain is None for size in dim.sizes)]
    for index, dim in enumerate(param.dims):
        if dim != Formula.of(1) or (param.pattern and index == len(param.dims) - 1):
            continue
        from_the_end = len(param.dims) - index
        for against in dict.fromkeys([*given[-from_the_end:][:1], *given[index : index + 1]]):
            full = param.but(*param.dims[:index], against, *param.dims[index + 1 :])
            if against.factors and draft.prober.is_right(draft.call(_sizes_above_one(draft), {name: full})):
                param, ones = full, [*ones, index]
                break
    return param, ones


def _broadcastable(draft: Draft, name: str) -> list[int]:
    """An op that is right on one broadcast means them all, apart from those on which it raises or reads too far."""
    prober, param = draft.prober, draft.tensors[name]
    others = {dim for other, each in draft.tensors.items() if other != name for dim in each.dims}
    dims = param.dims[:-1] if param.pattern else param.dims
    sizes = _sizes_above_one(draft)
    found = {}
    for index, dim in enumerate(dims):
        if dim.factors and dim in others:
            own = sizes | {size.name: 2 for size in dim.sizes if size.plain is None}
            call = draft.call(own, {name: param}, broadcast=[index])
            # A true broadcast gives what its copies would. Otherwise the others' surplus was merely ignored.
            tensor = call.tensors[name]
            full = tensor.tensor().expand(draft.call(own).tensors[name].shape)
            if prober.ask(call, call.with_inputs({name: tensor.with_values(full)})).same == (True,):
                found[index] = prober.handling(call)
    if Handling.RIGHT not in found.values():
        return []
    return [index for index, handling in found.items() if handling >= Handling.WRONG]


def infer_optional(draft: Draft, fixed: Sequence[str]) -> None:
    """Tensors that may be None, and values for the arguments that are None in the example."""
    prober, plain = draft.prober, draft.call()
    needed = {name for computed in (*draft.computed.values(), *draft.floors.values()) for name in computed.of}
    for name, param in [*draft.tensors.items()][1:]:
        if not param.mutated and name not in (*needed, *draft.computed, *draft.floors):
            without = plain.with_inputs({name: None})
            least = (
                Handling.BREAKS if draft.example.default_of(name) == [None] and prober.has_reference else Handling.WRONG
            )
            if prober.ask(without).accepted and prober.handling(without) >= least:
                draft.tensors[name] = param.but(optional=True)
    for name, leaf in draft.example.leaves.items():
        if leaf is None and name not in fixed:
            _give_a_value(draft, plain, name)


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
