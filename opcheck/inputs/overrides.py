"""What the user says about the domain, which wins over what was inferred."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcheck.domain import OneOf, Size, Tensor, with_sizes
from opcheck.errors import require_known
from opcheck.inputs.edits import admits_inputs
from opcheck.model.spec import Spec, Tolerance, map_arguments

Names = Sequence[str] | Mapping[str, Sequence[str]]  # for every tensor, or by argument


@dataclass(frozen=True, kw_only=True)
class Overrides:
    dtypes: Sequence[torch.dtype] = ()
    layouts: Names = field(default_factory=dict)
    values: Names = field(default_factory=dict)
    sizes: Mapping[str, int | Mapping[str, Any]] = field(default_factory=dict)  # a value, or keywords of `Size`
    min_size: int = 0
    fixed: Sequence[str] = ()  # scalars that keep their value; tensors that are never None or broadcast
    mutated: Sequence[str] = ()
    no_grad: Sequence[str] = ()
    domain: Mapping[str, Any] = field(default_factory=dict)  # whole parameters, by argument
    tolerance: Tolerance | None = None
    random: bool = False
    seeds: Sequence[str] = ()
    skip: Sequence[str] = ()
    name: str = ""

    def applied(self, spec: Spec) -> Spec:
        require_known("size", self.sizes, spec.sizes)
        sizes = {name: self._size(size) for name, size in spec.sizes.items()}

        def argument(path: str, leaf: Any) -> Any:
            leaf = with_sizes(self.domain.get(path, leaf), sizes if path not in self.domain else {})
            if isinstance(leaf, OneOf) and path in self.fixed:
                return OneOf(leaf.choices[0])
            return leaf.but(**self._options(path, leaf)) if isinstance(leaf, Tensor) else leaf

        changed = replace(
            spec,
            args=map_arguments(argument, spec.args),
            kwargs=map_arguments(argument, spec.kwargs),
            tolerance=self._tolerance(spec.tolerance),
            dtypes=self.dtypes or spec.dtypes,
            random=self.random or spec.random,
            seeds=self.seeds or spec.seeds,
            skip=self.skip or spec.skip,
            name=self.name or spec.name,
        )
        return changed if self._keeps_the_example(spec, changed) else replace(changed, example=None, more_examples=())

    def _keeps_the_example(self, spec: Spec, changed: Spec) -> bool:
        example = spec.example
        if example is None or example.inputs.keys() != changed.params.keys():
            return False
        if example.sizes.keys() != changed.sizes.keys():
            return False
        # The inference caps a size to keep the draws cheap, which does not hold for the example.
        for name, size in spec.sizes.items():
            if not self._size(replace(size, max=None)).allows(example.sizes[name]):
                return False
        return not (self.domain or self.layouts or self.dtypes) or admits_inputs(changed, example)

    def _tolerance(self, inferred: Tolerance) -> Tolerance:
        """A looser bound must not bring back, with the defaults of its other fields, what the inference let pass."""
        given = vars(self.tolerance or inferred).items()
        return replace(inferred, **{name: value for name, value in given if value != getattr(Tolerance, name)})

    def _size(self, size: Size) -> Size:
        given = self.sizes.get(size.name, {})
        limits = (
            {"choices": [given], "multiple_of": 1, "min": 0, "max": None, "optional": False}
            if isinstance(given, int)
            else dict(given)
        )
        require_known("limit of a size", limits, list(Size.__dataclass_fields__)[1:])
        if "max" in limits:
            limits.setdefault("reach", None)
        limited = replace(
            size, **{"min": max(size.least, self.min_size) if self.min_size else size.min, "example": None, **limits}
        )
        if "example" in limits or size.plain is None:
            return limited
        return replace(limited, example=limited.nearest(size.plain))

    def _options(self, name: str, param: Tensor) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for option, names in (("layouts", self.layouts), ("values", self.values)):
            own = names.get(name) if isinstance(names, Mapping) else names
            if own is not None:
                options[option] = own
        if "layouts" in options and param.usable_layouts[0] not in options["layouts"]:
            options["order"] = ()
        if self.dtypes and param.dtype and name not in self.domain:
            options["dtype"] = [each for each in param.dtype if each == param.dtype[0] or not each.is_floating_point]
        if name in self.fixed:
            options |= {"optional": False, "broadcast": (), "mixed": False}
        if name in self.mutated:
            options["mutated"] = True
        if name in self.no_grad:
            options["grad"] = False
        return options
