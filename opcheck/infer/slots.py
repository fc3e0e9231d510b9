"""The numbers of a call that may be sizes, and calls with other numbers in their place."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from opcheck.case import Call, Dense, Input
from opcheck.case.values import TOTALLING_PATTERNS
from opcheck.domain import Tensor
from opcheck.infer.draft import Draft
from opcheck.relations import rows_like
from opcheck.support.tensors import inexact


class Role(Enum):
    DIMENSION = auto()
    SCALAR = auto()  # an integer argument
    TOTAL = auto()  # what offsets end in, or what lengths add up to
    BOUND = auto()  # what indices, or lengths, stay within


class Slot(NamedTuple):
    argument: str
    role: Role
    dim: int = 0


Numbers = Mapping[Slot, int]


@dataclass(frozen=True)
class Bound:
    gap: int  # between the bound and the largest value: 1 for an index, and 0 for a length
    is_guessed: bool = False  # the reference could not be asked, so it is the next size of the example
    saturates: bool = False  # past it the reference raises no error, and only stops changing


class Slots:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.bounds: dict[str, Bound] = {}
        self.real: dict[Slot, int] = {}  # in the example
        for name in draft.free_tensors:
            self.add_tensor(name)
        for name, value in draft.example.call.inputs.items():
            # Integers below 2 are more likely axes or flags, and a default is no size of this call.
            if type(value) is int and value >= 2 and name not in (*draft.computed, *draft.example.implied):
                self.real[Slot(name, Role.SCALAR)] = value
        for name in sorted(draft.frozen):
            self._keep_room_for(draft.example.call.tensors[name].tensor())
        self.base = dict(self.real)  # the same, cut down for probing the reference

    def _keep_room_for(self, fixed: torch.Tensor) -> None:
        """Integers that cannot be varied may point into the least size that holds them, which then stays too."""
        if not inexact(fixed) and (top := int(fixed.long().max())) > 1:
            least = min((value for value in self.real.values() if value >= top), default=None)
            self.real = {slot: value for slot, value in self.real.items() if value != least}

    def add_tensor(self, name: str) -> dict[Slot, int]:
        param, shape = self.draft.tensors[name], self.draft.example.call.tensors[name].shape
        has_columns = isinstance(param.pattern, functools.partial) and param.pattern.func is rows_like
        added = {Slot(name, Role.DIMENSION, dim): size for dim, size in enumerate(shape[: -1 if has_columns else None])}
        if param.pattern in TOTALLING_PATTERNS:
            added[Slot(name, Role.TOTAL)] = int(param.high)  # type: ignore[arg-type]
        self.real |= added
        return added

    def of_role(self, *roles: Role) -> list[Slot]:
        return [slot for slot in self.base if slot.role in roles]

    def surplus(self, slot: Slot) -> int:
        """The offsets of n sequences are n + 1 numbers."""
        param = self.draft.tensors.get(slot.argument)
        is_last = param and slot.role is Role.DIMENSION and slot.dim == len(param.dims) - 1
        return int(bool(param and is_last and param.pattern == "offsets"))

    def param(self, name: str, numbers: Numbers) -> Tensor:
        param = self.draft.tensors[name]
        dims = [numbers.get(Slot(name, Role.DIMENSION, dim), size) for dim, size in enumerate(param.dims)]
        options: dict[str, Any] = {}
        if total := numbers.get(Slot(name, Role.TOTAL)):
            options["high"] = total
        if bound := numbers.get(Slot(name, Role.BOUND)):
            high = bound - self.bounds[name].gap
            options |= {"low": min(param.fill({}, "normal", 0).low or 0, high), "high": high}
        return param.but(*dims, **options)

    def call(self, numbers: Numbers, lows: Mapping[str, int] | None = None) -> Call:
        """`lows` raises the least value of some tensors, so that they point into what a table has gained."""
        tensors = {name: self.param(name, numbers) for name in self.draft.free_tensors}
        for name, low in (lows or {}).items():
            if not (raised := tensors[name].but(low=low)).has_too_few_values({}):
                tensors[name] = raised
        scalars = {slot.argument: value for slot, value in numbers.items() if slot.role is Role.SCALAR}
        return self.draft.call(tensors=tensors).with_inputs(scalars)

    def elements(self, numbers: Numbers) -> int:
        """Of the largest tensor."""
        shapes = (self.param(name, numbers).shape({}) for name in self.draft.free_tensors)
        return max((torch.Size(shape).numel() for shape in shapes), default=0)

    def cropped(self, call: Call, slot: Slot, size: int) -> Call | None:
        """The same values, with one slot back at `size`. None for a sparse tensor."""
        value: Input = size
        if slot.role is not Role.SCALAR:
            if not isinstance(tensor := call.tensors[slot.argument], Dense):
                return None
            values = tensor.tensor()
            if slot.role is Role.DIMENSION:
                value = Dense.of(values.narrow(slot.dim, 0, size), tensor.layout)
            elif self.draft.tensors[slot.argument].pattern == "lengths":
                value = Dense.of(values.cumsum(-1).clamp(max=size).diff(prepend=values[..., :1] * 0).to(values.dtype))
            else:
                value = Dense.of(values.clamp(max=size))
        return call.with_inputs({slot.argument: value})

    def twins(self, slots: Collection[Slot]) -> list[tuple[Slot, ...]]:
        """Grouped so that the same axis of tensors that are alike stands together, as for q, k and v.

        Chance gives two matrices an equal size, or makes them square. It seldom lines up whole shapes.
        """
        groups: dict[object, list[Slot]] = {}
        for slot in slots:
            key: object = slot
            if slot.role is Role.DIMENSION:
                shape = self.draft.example.call.tensors[slot.argument].shape
                if len(shape) > 2:
                    key = len(shape), slot.dim, shape[slot.dim]
                elif len({*shape}) == len(shape):
                    key = shape, slot.dim
            groups.setdefault(key, []).append(slot)
        return [tuple(group) for group in groups.values()]
