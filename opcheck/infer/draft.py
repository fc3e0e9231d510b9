"""The spec as inferred so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import Call, Dense, Input
from opcheck.domain import Computed, Formula, OneOf, Size, Tensor, with_sizes
from opcheck.infer.example import Example
from opcheck.infer.prober import Prober
from opcheck.inputs.simplest import tensor_input
from opcheck.model.spec import Spec


class Draft:
    def __init__(self, example: Example, prober: Prober) -> None:
        self.example, self.prober = example, prober
        self.tensors = {
            name: example.param(name, tensor.shape, dtype=tensor.dtype, mutated=name in prober.mutated)
            for name, tensor in example.call.tensors.items()
        }
        self.scalars: dict[str, OneOf | Formula] = {}  # those that vary
        self.computed: dict[str, Computed] = {}  # arguments that follow from others; a tensor stays in `tensors` too
        self.floors: dict[str, Computed] = {}  # for tensors whose values are at least what others give
        self.sizes: dict[str, Size] = {}  # the `example` of each is its value in the simplest call
        self.example_sizes: dict[str, int | None] = {}
        self.dtypes: list[torch.dtype] = [torch.float32]
        self.frozen: set[str] = set()  # tensors that keep the example's values
        self.kept: list[str] = []  # what the example shows, and the op gave no leave to change

    @property
    def free_tensors(self) -> dict[str, Tensor]:
        return {n: param for n, param in self.tensors.items() if n not in self.frozen and n not in self.computed}

    def keep(self, what: str) -> None:
        if what not in self.kept:
            self.kept.append(what)

    def drawn(self, name: str, param: Tensor, kind: str = "normal", seed: int = 0) -> Call:
        """The example with one tensor drawn from `param`."""
        tensor = tensor_input(param, {}, self.example.call.tensors[name].dtype, kind, seed)
        return self.completed(self.example.call.with_inputs({name: tensor}))

    def call(
        self,
        sizes: Mapping[str, int | None] | None = None,
        tensors: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> Call:
        """The simplest call, with some sizes or parameters changed. `options` are for drawing the changed ones."""
        bound = {name: size.plain for name, size in self.sizes.items()} | dict(sizes or {})
        inputs: dict[str, Input] = dict(self.example.call.inputs)
        for index, (name, param) in enumerate((self.tensors | dict(tensors or {})).items()):
            is_changed = name in (tensors or {})
            if is_changed or not param.absent:
                dtype = (param.dtype or self.dtypes)[0]
                inputs[name] = tensor_input(param, bound, dtype, seed=12 * index, **(options if is_changed else {}))
        inputs |= {name: param.value(bound) for name, param in self.scalars.items() if isinstance(param, Formula)}
        return self.completed(Call({}, inputs))

    def completed(self, call: Call) -> Call:
        """With the arguments that follow from others."""
        for name, computed in self.computed.items():
            value = computed.function(*(call.tensors[other].tensor() for other in computed.of))
            call = call.with_inputs({name: Dense.of(value) if isinstance(value, torch.Tensor) else value})
        return call

    def replace_size(self, size: Size) -> None:
        self.sizes[size.name] = size
        self.tensors = {name: with_sizes(param, self.sizes) for name, param in self.tensors.items()}
        self.scalars = {name: with_sizes(param, self.sizes) for name, param in self.scalars.items()}

    def spec(self) -> Spec:
        tensors = self.tensors | {name: self.tensors[name].but(low=floor) for name, floor in self.floors.items()}
        sizes = {name: size.plain for name, size in self.sizes.items()}
        largest = max((math.prod(filter(None, param.shape(sizes))) for param in tensors.values()), default=0)
        spec = self.example.spec(
            tensors | self.scalars | self.computed,
            dtypes=self.dtypes,
            inferred=True,
            tolerance=self.example.tolerance,
            max_elements=max(Spec.max_elements, 2 * largest),
        )
        given = self.example.call.inputs
        example = Call({n: self.example_sizes.get(n) for n in spec.sizes}, {n: given[n] for n in spec.params})
        return replace(spec, example=example)

    def all_notes(self) -> list[str]:
        fixed = [
            f"{name}.shape[{index - len(param.dims)}]"
            for name, param in self.free_tensors.items()
            for index, dim in enumerate(param.dims)
            if not dim.factors
        ]
        fixed += [f"the shape and values of {name}" for name in self.tensors if name in self.frozen]
        varied = self.tensors | self.scalars | self.computed
        unvaried = [name for name in self.example.leaves if name not in varied]
        left_out = [name for name in unvaried if self.example.leaves[name] is None or name in self.example.implied]
        lists = {
            "Could not be varied": fixed + [name for name in unvaried if name not in left_out],
            "Kept as in the example, since the op may rely on it": self.kept,
            "Not tried, since the example gives no value": left_out + self.example.left_out,
        }
        notes = [f"{heading}: {', '.join(names)}." for heading, names in lists.items() if names]
        if self.prober.is_own_reference:
            notes.insert(0, "The reference calls the op itself, so the op's results were held against no other.")
        return notes
