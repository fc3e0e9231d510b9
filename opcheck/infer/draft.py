"""The spec as inferred so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import LAYOUTS, Call, Dense, Input, Layout, Sparse
from opcheck.case.values import FINITE
from opcheck.domain import Formula, OneOf, Size, Tensor, with_sizes
from opcheck.infer.example import Example
from opcheck.infer.prober import Prober
from opcheck.spec import Spec, Tolerance
from opcheck.strategies.inputs import tensor_input

Slot = tuple[str, int | None]  # a dimension of a tensor, or with None an integer argument


class Draft:
    def __init__(self, example: Example, prober: Prober) -> None:
        self.example, self.prober = example, prober
        self.notes: list[str] = []
        self.base = self._small_enough()
        prober.study(self.base)
        self.tensors = {name: self._param(name, tensor) for name, tensor in self.base.tensors.items()}
        self.scalars: dict[str, OneOf | Formula] = {}  # those that vary
        self.sizes: dict[str, Size] = {}
        self.dtypes: list[torch.dtype] = [torch.float32]
        self.frozen: set[str] = set()  # tensors that keep the example's values
        self.bounds: dict[str, int] = {}  # for a tensor of indices or offsets, the size that its `high` may follow

    def _small_enough(self) -> Call:
        for smaller in filter(None, self.example.reductions()):
            if (
                not (answer := self.prober.ask(call := self.example.call(smaller), patience=5)).raised
                and not answer.fatal
            ):
                changes = ", ".join(f"{old} to {new}" for old, new in smaller.items() if old != new)
                self.notes.append(f"The example is large, so its sizes were cut from {changes}.")
                return call
        return self.example.call()

    def _param(self, name: str, tensor: Dense | Sparse) -> Tensor:
        param = self.example.param(name, tensor.shape, dtype=tensor.dtype, mutated=name in self.prober.mutated)
        if isinstance(tensor, Dense) and tensor.layout.order and not self.prober.broken:
            # An op for column-major or channels-last input has that as its simplest layout.
            if not self.prober.accepts(self.base.with_inputs({name: tensor.with_layout(Layout())}), guessing=False):
                return param.but(layouts=[tensor.traits[0], *(other for other in LAYOUTS if other != tensor.traits[0])])
        return param

    def slots(self) -> dict[Slot, int]:
        """Every number in the example that could be a size. Integers below 2 are more likely axes or flags."""
        found: dict[Slot, int] = {}
        for name, tensor in self.base.tensors.items():
            found |= {} if name in self.frozen else {(name, dim): size for dim, size in enumerate(tensor.shape)}
        return found | {(name, None): v for name, v in self.base.inputs.items() if type(v) is int and v >= 2}

    def drawn(self, name: str, param: Tensor, kind: str = "normal", seed: int = 0) -> Call:
        """The example with one tensor drawn from `param`."""
        return self.base.with_inputs({name: tensor_input(param, {}, self.base.tensors[name].dtype, kind, seed)})

    def call(
        self,
        sizes: Mapping[str, int | None] | None = None,
        tensors: Mapping[str, Tensor] | None = None,
        kind: str = "normal",
        **options: Any,
    ) -> Call:
        """A call drawn from the draft, with some sizes or parameters changed. `options` are for the changed ones."""
        bound = {name: size.plain for name, size in self.sizes.items()} | dict(sizes or {})
        inputs: dict[str, Input] = dict(self.base.inputs)
        for index, (name, param) in enumerate((self.tensors | dict(tensors or {})).items()):
            own = options if name in (tensors or {}) else {}
            inputs[name] = tensor_input(param, bound, (param.dtype or self.dtypes)[0], kind, 12 * index, **own)
        inputs |= {name: param.value(bound) for name, param in self.scalars.items() if isinstance(param, Formula)}
        return Call({}, inputs)

    def replace_size(self, size: Size) -> None:
        self.sizes[size.name] = size
        self.tensors = {name: with_sizes(param, self.sizes) for name, param in self.tensors.items()}
        self.scalars = {name: with_sizes(param, self.sizes) for name, param in self.scalars.items()}

    def keep_to_ordinary_input(self) -> None:
        """Leave out empty tensors, NaN, infinities and mixed dtypes."""
        self.notes.append("The op is one call of torch, so empty, non-finite and mixed-dtype input was left out.")
        self.tensors = {name: param.but(values=FINITE, mixed=False) for name, param in self.tensors.items()}
        for size in list(self.sizes.values()):
            self.replace_size(replace(size, min=max(size.min, 1)) if size.example != 0 else size)

    def spec(self) -> Spec:
        params = self.tensors | self.scalars
        largest = max((math.prod(filter(None, tensor.shape)) for tensor in self.base.tensors.values()), default=0)
        sizes = {name: size.plain for name, size in self.sizes.items()}
        loose = self.prober.loose
        return self.example.spec(
            params,
            dtypes=self.dtypes,
            stock=self.prober.trusts_torch,
            tolerance=Tolerance(
                wider_reference=loose,
                either_rounding=loose,
                nan_may_spread=loose and not self.example.reference_minds_nan,
            ),
            max_elements=max(Spec.max_elements, 2 * largest),
            example=Call(sizes, {name: self.base.inputs[name] for name in self.base.inputs if name in params}),
        )

    def all_notes(self) -> list[str]:
        fixed = [
            f"{name}.shape[{index - len(param.dims)}]"
            for name, param in self.tensors.items()
            for index, dim in enumerate(param.dims)
            if not dim.factors and name not in self.frozen
        ]
        fixed += [f"the shape and values of {name}" for name in self.tensors if name in self.frozen]
        fixed += [
            name
            for name, leaf in self.example.leaves.items()
            if name not in self.tensors | self.scalars and leaf is not None
        ]
        lists = {"Could not be varied": fixed, "Not tried, since the example gives no value": self.example.left_out}
        return self.notes + [f"{heading}: {', '.join(names)}." for heading, names in lists.items() if names]
