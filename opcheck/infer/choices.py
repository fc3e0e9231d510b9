"""The choices beyond sizes and values: dtypes, scalars, broadcasts, and arguments that may be left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.case import FORMATS, Call, Dense, Sparse
from opcheck.domain import Formula, OneOf, SparseTensor, Tensor
from opcheck.infer.draft import Draft
from opcheck.strategies.inputs import Structure

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def infer_dtypes(draft: Draft, given: Sequence[torch.dtype]) -> None:
    """Tensors with the dtype of the first floating-point one share a dtype. Any other has its own."""
    prober, own = draft.prober, {name: tensor.dtype for name, tensor in draft.base.tensors.items()}
    if not own:
        return
    main = next((dtype for dtype in own.values() if dtype in FLOATS + COMPLEX), next(iter(own.values())))
    shared = [name for name in own if own[name] == main and (main not in INTEGERS or name not in draft.bounds)]

    def call(dtypes: dict[str, torch.dtype]) -> Call:
        return draft.call(tensors={name: draft.tensors[name].but(dtype=dtype) for name, dtype in dtypes.items()})

    def valid(dtype: torch.dtype) -> bool:
        probe = call(dict.fromkeys(shared, dtype))
        certain = main in FLOATS and {*own.values()} & {*FLOATS} == {main}
        return prober.accepts(probe) if certain else prober.extends([probe])[0]

    family = next((family for family in (FLOATS, COMPLEX, INTEGERS) if main in family), ())
    dtypes = list(given) or [main, *filter(valid, (dtype for dtype in family if dtype != main))]
    for name in (name for name in own if name not in shared and own[name] in INTEGERS[:2]):
        other = torch.int32 if own[name] == torch.int64 else torch.int64
        if abs(draft.tensors[name].fill(dict.fromkeys(draft.sizes, 1), "normal", 0).high or 0) < 2**31:
            if prober.extends([call({name: other})])[0]:
                draft.tensors[name] = draft.tensors[name].but(dtype=(own[name], other))
    for name in (name for name in own if name not in shared and own[name] in FLOATS and main in COMPLEX):
        if prober.extends([call({name: main})])[0]:
            draft.tensors[name] = draft.tensors[name].but(dtype=(own[name], main))
    pairs = [(a, b) for a in dtypes[:3] for b in dtypes[:3] if a != b] if main in FLOATS else []
    for name in shared[1:] if pairs else ():
        probes = (call(dict.fromkeys(shared, rest) | {name: dtype}) for rest, dtype in pairs)
        # A strict reference refuses the other pairs, and often takes only float32 beside a half.
        if (any if prober.strict else all)(prober.extends([probe])[0] for probe in probes):
            draft.tensors[name] = draft.tensors[name].but(mixed=True)
    # Parameters, such as a norm's weight and bias, may have to be float32 together.
    rank = {name: len(draft.base.tensors[name].shape) for name in shared}
    parameters = [name for name in shared if rank[name] < rank[shared[0]]]
    if prober.strict and len(parameters) > 1 and (half := next((d for d in dtypes if d in FLOATS[1:3]), None)):
        if prober.extends([call(dict.fromkeys(shared, half) | dict.fromkeys(parameters, torch.float32))])[0]:
            draft.tensors |= {name: draft.tensors[name].but(mixed=True) for name in parameters}
    draft.tensors |= {name: draft.tensors[name].but(dtype=()) for name in shared}
    draft.dtypes = dtypes


def infer_scalars(draft: Draft, fixed: Sequence[str]) -> None:
    prober = draft.prober
    if prober.broken:
        return
    plain = draft.call()
    usual = prober.ask(plain)
    rank = max((len(tensor.shape) for tensor in plain.tensors.values()), default=0)
    # A launcher's integer may be a stride or a count, which only its caller can keep right.
    geometry = {n for t in plain.tensors.values() if isinstance(t, Dense) for n in (*t.shape, *t.strides, t.numel)}
    for name in draft.example.scalars:
        value = draft.base.inputs[name]
        if name in draft.scalars or name in fixed:
            continue
        if (
            type(value) is int
            and value > 1
            and value in geometry
            and not prober.strict
            and not _is_ours(draft, plain, name, value)
        ):
            continue

        def valid(choice: Any, name: str = name, value: Any = value) -> bool:
            call = plain.with_inputs({name: choice})
            if not prober.accepts(call, usual.finite):
                return False
            if name in draft.example.implied:  # nobody asked for it, so both sides have to show that they mean it
                answer = prober.ask(call)
                return answer.fingerprint != usual.fingerprint and not (answer.mutates or prober.refuses(call))
            if not prober.loose:
                return True
            # A loose reference may ignore an argument, such as a block size, or take values that make no sense.
            senseless = type(value) is int and choice <= 0 < value - rank + 1
            return prober.handles(call) if senseless or prober.stock else not prober.refuses(call)

        candidates = (
            _candidates(value, rank, prober.strict) if not isinstance(value, str) else _words(draft, plain, name)
        )
        if choices := list(filter(valid, (choice for choice in dict.fromkeys(candidates) if choice != value))):
            draft.scalars[name] = OneOf(value, *choices)


def _is_ours(draft: Draft, plain: Call, name: str, value: int) -> bool:
    """Whether an integer that equals a size or a stride is free all the same."""
    calls = [plain.with_inputs({name: other}) for other in (value // 2, value - 1)]
    return draft.prober.has_reference and any(draft.prober.accepts(c) and draft.prober.handles(c) for c in calls)


def _candidates(value: Any, rank: int, strict: bool) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (value + 1, 1, 0, -1, 2, value - 1, 2 * value, 3, -2, rank - 1, 7)
        yield from (37, 130, -3) if strict else ()
    elif 0 < abs(value) < 1e-2:  # an epsilon
        yield from (value * 100, value / 10, 0.5)
    else:
        yield from (0.5, 2.0, 0.0, 1.0, -1.0, value / 2, value * 3, -value, 0.1, 20.0)


def _words(draft: Draft, plain: Call, name: str) -> Iterator[str]:
    """The short strings in the reference's code, if it knows its words from others."""
    code = getattr(draft.example.reference or draft.example.op, "__code__", None)
    if code and not draft.prober.accepts(plain.with_inputs({name: "no such word"})):
        constants = [
            item for each in code.co_consts for item in (each if isinstance(each, tuple | frozenset) else [each])
        ]
        yield from sorted(item for item in constants if isinstance(item, str) and item.isidentifier())


def infer_broadcasts(draft: Draft) -> None:
    # With an output buffer, one input keeps its full shape, or the buffer would be too large.
    full = [name for name, param in draft.tensors.items() if not param.mutated][:1] if draft.prober.mutated else []
    for name, param in draft.tensors.items():
        if type(param) is Tensor and name not in (*draft.frozen, *full) and not param.mutated:
            widened, ones = _without_ones(draft, name)
            draft.tensors[name] = widened
            draft.tensors[name] = widened.but(broadcast=sorted({*ones, *_broadcastable(draft, name)}))


def _without_ones(draft: Draft, name: str) -> tuple[Tensor, list[int]]:
    """A 1 in the example may stand for the size that it is broadcast against. Returns those dimensions too."""
    param, ones = draft.tensors[name], list[int]()
    widest = max(draft.tensors.values(), key=lambda each: len(each.dims))
    for index, against in zip(reversed(range(len(param.dims))), reversed(widest.dims)):
        if param.dims[index] == Formula.of(1) and against.factors and param.pattern is None:
            full = param.but(*param.dims[:index], against, *param.dims[index + 1 :])
            if draft.prober.extends([draft.call(tensors={name: full})])[0]:
                param, ones = full, [*ones, index]
    return param, ones


def _broadcastable(draft: Draft, name: str) -> list[int]:
    prober, param = draft.prober, draft.tensors[name]
    others = {dim for other, each in draft.tensors.items() if other != name for dim in each.dims}
    dims = param.dims[:-1] if param.pattern else param.dims
    shared = [index for index, dim in enumerate(dims) if dim.factors and dim in others]
    sizes = {size.name: size.nearest(2) for size in draft.sizes.values() if (size.plain or 0) < 2}
    calls = [draft.call(sizes, {name: param}, broadcast=[index]) for index in shared]
    # A true broadcast leaves the result's shape as it was. Otherwise the other tensors' surplus was merely ignored.
    shapes = prober.ask(draft.call(sizes)).shapes if calls and not prober.broken else ()
    verdicts = zip(shared, calls, prober.extends(calls))
    return [index for index, call, allowed in verdicts if allowed and prober.ask(call).shapes == shapes]


def infer_options(draft: Draft) -> None:
    """Tensors that may be None, and other sparse formats and index dtypes."""
    prober = draft.prober
    for position, (name, param) in enumerate(draft.tensors.items()):
        if position and not param.mutated and prober.extends([draft.call().with_inputs({name: None})])[0]:
            param = param.but(optional=True)
        if isinstance(param, SparseTensor) and isinstance(example := draft.base.inputs[name], Sparse):

            def valid(name: str = name, **structure: Any) -> bool:
                return prober.extends(
                    [draft.call(tensors={name: draft.tensors[name]}, structure=Structure(**structure))]
                )[0]

            matrix = len(example.shape) - example.dense_dims >= 2
            formats = [each for each in FORMATS if each == example.format or (matrix and valid(format=each))]
            formats.sort(key=lambda each: each != example.format)
            dtypes = dict.fromkeys([example.index_dtype, torch.int64, torch.int32])
            index_dtypes = [d for d in dtypes if d == example.index_dtype or valid(format=formats[-1], index_dtype=d)]
            param = param.but(formats=formats, index_dtypes=index_dtypes)
        draft.tensors[name] = param
