"""The dtypes of each tensor. The reference decides, so that a dtype on which the op is wrong is a finding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from opcheck.case import Call
from opcheck.domain import Formula, Size
from opcheck.infer.draft import Draft
from opcheck.infer.probes import Handling
from opcheck.support.interpreter import is_interpreted

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
HALVES = (torch.float16, torch.bfloat16)
COMPLEX = (torch.complex64, torch.complex128)
INDICES = (torch.int64, torch.int32)
INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8)


def infer_dtypes(draft: Draft, given: Sequence[torch.dtype]) -> None:
    """Tensors with the dtype of the first floating-point one share a dtype. Any other has its own."""
    free = {name: param for name, param in draft.tensors.items() if name not in draft.computed and not param.view}
    own = {name: param.dtype[0] for name, param in free.items()}
    if not own:
        return
    main = next((dtype for dtype in own.values() if dtype in FLOATS + COMPLEX), next(iter(own.values())))
    indices = [name for name in own if isinstance(draft.tensors[name].high, Size | Formula)]
    shared = [name for name in own if own[name] == main and (main not in INTEGERS or name not in indices)]
    family: Sequence[torch.dtype] = next((family for family in (FLOATS, COMPLEX, INTEGERS) if main in family), ())
    # Sums of counts overflow a narrow integer, by no fault of the op's.
    if main in INDICES and not _is_elementwise(draft):
        family = INDICES
    if is_interpreted() and draft.prober.launches_kernels(draft.call()):  # which could not compute in bfloat16
        family = tuple(each for each in family if each != torch.bfloat16)
    dtypes = list(given) or [main, *(each for each in family if each != main and _takes(draft, shared, each))]
    for name in own:
        if name not in shared:
            draft.tensors[name] = draft.tensors[name].but(dtype=[own[name], *_others_for(draft, name, own, main)])
    if main in FLOATS:
        _allow_mixed(draft, shared, dtypes)
    draft.tensors |= {name: draft.tensors[name].but(dtype=()) for name in shared}
    draft.dtypes = dtypes


def _is_elementwise(draft: Draft) -> bool:
    call = draft.call()
    shapes = [*draft.prober.ask(call).shapes, *(tensor.shape for tensor in call.tensors.values())]
    return len({tuple(shape) for shape in shapes}) == 1


def _call(draft: Draft, dtypes: dict[str, torch.dtype]) -> Call:
    return draft.call(tensors={name: draft.tensors[name].but(dtype=dtype) for name, dtype in dtypes.items()})


def _accepts(draft: Draft, dtypes: dict[str, torch.dtype]) -> bool:
    call = _call(draft, dtypes)
    if not draft.prober.has_reference:
        return draft.prober.accepts(call)
    return draft.prober.ask(call, on_device=True).accepted  # torch has other kernels on each device


def _takes(draft: Draft, names: Sequence[str], dtype: torch.dtype) -> bool:
    own = draft.tensors[names[0]].dtype[0] if names else None
    if dtype in INTEGERS:
        info, params = torch.iinfo(dtype), [draft.tensors[name] for name in names]
        if any(isinstance(p.high, int) and not info.min <= p.low <= p.high <= info.max for p in params):  # type: ignore[operator]
            return False
        if own not in INDICES or dtype not in INDICES:  # a narrow integer is a format, such as two packed nibbles
            return draft.prober.is_right(_call(draft, dict.fromkeys(names, dtype)))
    elif not draft.prober.has_reference:
        return True  # the search lists a refusal as a limit
    return _accepts(draft, dict.fromkeys(names, dtype))


def _others_for(draft: Draft, name: str, own: dict[str, torch.dtype], main: torch.dtype) -> Iterable[torch.dtype]:
    dtype = own[name]
    if name in draft.frozen or any(name in each.of for each in (*draft.computed.values(), *draft.floors.values())):
        return []
    if dtype in INDICES:
        return [other for other in INDICES if other != dtype and _takes(draft, [name], other)]
    if dtype not in FLOATS:
        return []
    candidates = [main] if main in COMPLEX else [other for other in FLOATS[:3] if other != dtype]
    if main in COMPLEX or draft.tensors[name].mutated or [*own.values()].count(dtype) > 1:  # it may follow another
        return [other for other in candidates[:1] if draft.prober.is_right(_call(draft, {name: other}))]
    return [other for other in candidates if _accepts(draft, {name: other})]


def _allow_mixed(draft: Draft, shared: Sequence[str], dtypes: Sequence[torch.dtype]) -> None:
    """A norm's weight and bias are often float32 beside a half input, each on its own or only together."""
    half = next((dtype for dtype in dtypes if dtype in HALVES), None)
    if half is None or torch.float32 not in dtypes:
        return
    rank = len(draft.tensors[shared[0]].dims)
    parameters = tuple(name for name in shared if len(draft.tensors[name].dims) < rank)
    for names in dict.fromkeys([*((name,) for name in shared[1:]), parameters]):
        mixed = dict.fromkeys(shared, half) | dict.fromkeys(names, torch.float32)
        if not names or not _accepts(draft, mixed):
            continue
        # Tensors of one rank are peers, such as q, k and v, and only the op can show that they may differ.
        is_buffer = any(draft.tensors[name].mutated for name in names)
        least = Handling.RIGHT if is_buffer else Handling.WRONG
        if ({*names} <= {*parameters} and not is_buffer) or draft.prober.handling(_call(draft, mixed)) >= least:
            draft.tensors |= {name: draft.tensors[name].but(mixed=True) for name in names}
