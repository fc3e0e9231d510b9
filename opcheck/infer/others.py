"""The examples after the first: what differs between them varies, and each becomes a call of the spec."""

from __future__ import annotations

from typing import Any

import torch

from opcheck.case import Call
from opcheck.domain import Formula, OneOf, Tensor, is_scalar
from opcheck.infer.draft import Draft
from opcheck.infer.example import Example
from opcheck.inputs.edits import admits_inputs
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact


def vary_what_differs(draft: Draft) -> None:
    """Scalars, dtypes and None. The sizes that another example needs come from the draft's loosenings."""
    first = draft.example
    for other in draft.others:
        for name, leaf in other.leaves.items() if other.leaves.keys() == first.leaves.keys() else ():
            own, param = first.leaves[name], draft.tensors.get(name)
            if param and leaf is None:
                draft.tensors[name] = param.but(optional=True)
            elif param and isinstance(leaf, torch.Tensor):
                _allow_dtype(draft, name, leaf.dtype, other)
            elif is_scalar(own) and is_scalar(leaf) and name not in draft.computed and not param:
                scalar = draft.scalars.get(name, OneOf(own))
                if isinstance(scalar, OneOf) and repr(leaf) not in map(repr, scalar.choices):
                    draft.scalars[name] = OneOf(*scalar.choices, leaf)


def _allow_dtype(draft: Draft, name: str, dtype: torch.dtype, other: Example) -> None:
    param = draft.tensors[name]
    if inexact(dtype) != inexact(draft.example.tensors[name].dtype):  # what integers show is not true of floats
        return
    if param.dtype:
        draft.tensors[name] = param.but(dtype=[*dict.fromkeys([*param.dtype, dtype])])
        return
    draft.dtypes = [*dict.fromkeys([*draft.dtypes, dtype])]
    shared = [
        tensor.dtype
        for each, tensor in other.tensors.items()
        if each in draft.tensors and not draft.tensors[each].dtype
    ]
    if dtype != shared[0]:
        draft.tensors[name] = param.but(mixed=True)


def as_call(draft: Draft, other: Example) -> Call | None:
    """The example as a call of the draft's spec, if it is one."""
    spec, given = draft.spec(), other.call.inputs
    if other.leaves.keys() != spec.leaves.keys() or other.device != draft.example.device:
        return None
    constants = spec.leaves.keys() - spec.params.keys() - spec.computed.keys()
    if not all(_are_the_same(spec.leaves[name], other.leaves[name]) for name in constants):
        return None
    inputs = {name: given.get(name, other.leaves[name]) for name in spec.params}
    if any((name in other.tensors) != (name in spec.tensors) for name, value in inputs.items() if value is not None):
        return None
    call = Call(_solved_sizes(spec, other), inputs)
    numbers = (
        param.value(call.sizes) == inputs[name] for name, param in spec.params.items() if isinstance(param, Formula)
    )
    chosen = (size.allows(call.sizes[name]) for name, size in spec.sizes.items() if size.choices)
    if not (all(numbers) and all(chosen) and admits_inputs(spec, call)):
        return None
    computed = spec.inputs(call, other.device) if spec.computed else {}
    return call if all(_are_equal(computed[name], other.leaves[name]) for name in spec.computed) else None


def _solved_sizes(spec: Spec, other: Example) -> dict[str, int | None]:
    """A formula with one unknown size gives that size. Whether the rest agree is for the caller to see."""
    equations: list[tuple[Formula, int | None]] = []
    for name, param in spec.params.items():
        if isinstance(param, Tensor) and name in other.tensors:
            shape = [*other.tensors[name].shape]
            equations += zip(param.dims, [*[None] * (len(param.dims) - len(shape)), *shape])  # the first are optional
        elif isinstance(param, Formula) and type(other.leaves[name]) is int:
            equations.append((param, other.leaves[name]))
    sizes: dict[str, int | None] = {}
    for _ in spec.sizes:
        for formula, value in sorted(equations, key=lambda each: each[1] == 1):  # a 1 may be a broadcast
            unknown = [size for size in formula.sizes if size.name not in sizes]
            if len(unknown) == 1 and value is None and unknown[0].optional:
                sizes[unknown[0].name] = None
            elif len(unknown) == 1 and value is not None:
                at_0, at_1 = (formula.value(sizes | {unknown[0].name: each}) or 0 for each in (0, 1))
                sizes[unknown[0].name] = (value - at_0) // ((at_1 - at_0) or 1)
    return {name: sizes.get(name, size.plain) for name, size in spec.sizes.items()}


def _are_the_same(one: Any, other: Any) -> bool:
    return one is other or (is_scalar(one) and repr(one) == repr(other))


def _are_equal(one: Any, other: Any) -> bool:
    return (
        torch.equal(one, other) if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) else one == other
    )
