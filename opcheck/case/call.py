"""One call of an op, and a case: the calls that one check makes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from opcheck.case.dense import Dense
from opcheck.case.sparse import Sparse
from opcheck.support.tensors import inexact, widen

Input = Dense | Sparse | bool | int | float | str | torch.dtype | tuple[Any, ...] | list[Any] | None
Sizes = Mapping[str, int | None]  # None where an optional dimension is absent


@dataclass(frozen=True)
class Call:
    sizes: Sizes
    inputs: Mapping[str, Input]  # the arguments that vary; the spec holds the constant ones

    @property
    def tensors(self) -> dict[str, Dense | Sparse]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Dense | Sparse)}

    @cached_property
    def largest_float(self) -> float:
        """In size, or NaN if there is one. Each costly check asks this of every call, so it is kept."""
        floats = [tensor.tensor() for tensor in self.tensors.values() if inexact(tensor.dtype)]
        peaks = [float(widen(values).abs().max()) for values in floats if values.numel()]
        return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0)

    def with_inputs(self, changes: Mapping[str, Input]) -> Call:
        return Call(self.sizes, {**self.inputs, **changes})

    def describe(self) -> dict[str, str]:
        tensors = self.tensors
        return {name: tensors[name].describe() if name in tensors else repr(v) for name, v in self.inputs.items()}

    def lines(self) -> list[str]:
        """Each argument, with its values if they are few."""
        values = {name: tensor.shown_values() for name, tensor in self.tensors.items()}
        described = self.describe().items()
        return [f"{name}: {text}" + (f" = {values[name]}" if values.get(name) else "") for name, text in described]


@dataclass(frozen=True)
class Case:
    check: str
    calls: tuple[Call, ...]  # made in order; most checks take one
    options: Mapping[str, str | int | bool] = field(default_factory=dict)  # the check's own; absent is simplest

    @property
    def call(self) -> Call:
        return self.calls[-1]

    def with_calls(self, *calls: Call) -> Case:
        return replace(self, calls=calls)

    def without(self, option: str) -> Case:
        return replace(self, options={key: value for key, value in self.options.items() if key != option})
