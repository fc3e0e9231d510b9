"""What the ways to make a call large have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opcheck.case import Call, Case, Dense, Fill
from opcheck.case.call import Sizes
from opcheck.checks.base import Effort
from opcheck.domain import Formula, Size
from opcheck.inputs.simplest import simplest_call
from opcheck.model.endings import Skip
from opcheck.model.outcome import Failed
from opcheck.model.spec import Spec
from opcheck.source.script import Script
from opcheck.trial.trial import Trial

INT32_LIMIT = 2**31
SPELLED_OUT = 64  # elements; a larger tensor is saved as its recipe


class Unit(NamedTuple):
    """What an amount counts, in the user's terms."""

    words: str  # such as "x.shape[0] = {}"
    each: int = 1  # so many of those for each one of the amount

    def of(self, amount: int) -> str:
        return self.words.replace("{}", f"{amount * self.each:,}")


class Enlargement(ABC):
    option = ""  # holds the amount by which a case is large

    @abstractmethod
    def cases(self, spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]: ...

    @abstractmethod
    def run(self, trial: Trial, case: Case) -> None: ...

    @abstractmethod
    def repro(self, script: Script, case: Case, failed: Failed) -> str: ...

    @abstractmethod
    def unit(self, spec: Spec, case: Case) -> Unit: ...

    def amount(self, case: Case) -> int:
        return int(case.options[self.option])

    def with_amount(self, spec: Spec, case: Case, amount: int) -> Case | None:
        """None if the spec does not allow that."""
        return replace(case, options={**case.options, self.option: amount})

    def described(self, spec: Spec, case: Case) -> dict[str, str]:
        """The arguments of the large call."""
        return case.call.describe()

    def elements_for_each(self, spec: Spec, case: Case) -> set[int]:
        """How many elements one more of the amount adds to each tensor."""
        size = size_of(spec, case)
        params = [spec.tensors[name] for name in case.call.tensors]
        with_it = [param for param in params if any(size in dim.sizes for dim in param.dims)]
        return {max(math.prod(param.shape({**case.call.sizes, size.name: 1})), 1) for param in with_it}


def size_of(spec: Spec, case: Case) -> Size:
    if (name := case.options.get("along")) not in spec.sizes:
        raise Skip(f"the spec has no size named {name}")
    return spec.sizes[str(name)]


def plain_call(spec: Spec, sizes: Sizes | None = None) -> Call:
    """With ordinary values, which a saved case holds as recipes. So it stays small at any size."""
    call = simplest_call(spec, sizes)
    for name, tensor in call.tensors.items():
        if isinstance(tensor, Dense) and isinstance(tensor.values, Fill) and tensor.numel > SPELLED_OUT:
            call = call.with_inputs({name: replace(tensor, values=replace(tensor.values, is_saved=True))})
    return call


def dims_of(spec: Spec, call: Call, size: Size) -> dict[str, int] | None:
    """For each tensor that has the size, its dimension. None if one has it in any other way, or is no plain tensor."""
    dims = {}
    for name in call.tensors:
        param = spec.tensors[name]
        uses = [dim for dim in param.dims if size in dim.sizes]
        if uses and (uses != [Formula.of(size)] or name not in spec.plain_tensors):
            return None
        if uses:
            dims[name] = param.present_dims(call.sizes).index(param.dims.index(uses[0]))
    return dims


def scalars_at(spec: Spec, sizes: Sizes) -> dict[str, int | None]:
    """The integer arguments that are sizes."""
    return {name: param.value(sizes) for name, param in spec.params.items() if isinstance(param, Formula)}


def described_at(spec: Spec, case: Case, length: int) -> dict[str, str]:
    """The arguments of a case's call, with its long size at this length."""
    sizes = {**case.call.sizes, size_of(spec, case).name: length}
    tensors = {
        name: replace(tensor, shape=spec.tensors[name].shape(sizes)) for name, tensor in case.call.tensors.items()
    }
    return case.call.with_inputs({**tensors, **scalars_at(spec, sizes)}).describe()


def unit_of_size(spec: Spec, case: Case) -> Unit:
    """In the terms of the first tensor that has the size, since an inferred size's name means nothing to the user."""
    size = size_of(spec, case)
    sizes = case.call.sizes
    uses = [(name, dim) for name in case.call.tensors for dim in spec.tensors[name].dims if size in dim.factors]
    for name, formula in sorted(uses, key=lambda use: use[1] != Formula.of(size)):
        param, each = spec.tensors[name], formula.value({**sizes, size.name: 1})
        if not formula.constant:
            dim = param.present_dims(sizes).index(param.dims.index(formula))
            return Unit(f"{name}.shape[{dim}] = {{}}", each or 1)
    return Unit(f"{size.name} = {{}}")
