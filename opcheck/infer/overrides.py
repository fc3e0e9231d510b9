"""What the user says about the domain, which wins over what was inferred."""

from __future__ import annotations

import ast
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch

from opcheck.case import KINDS, LAYOUTS
from opcheck.checks.registry import all_checks
from opcheck.domain import OneOf, Size, Tensor, as_dtypes, with_sizes
from opcheck.errors import UsageError, require_known, require_type
from opcheck.infer.example import Example
from opcheck.source.lookup import syntax_of
from opcheck.spec import Spec, Tolerance, map_arguments
from opcheck.strategies.edits import admits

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
    skip: Sequence[str] = ()
    name: str = ""

    def validate(self, example: Example) -> None:
        """Refuse what is wrong before any time is spent on probing."""
        object.__setattr__(self, "dtypes", as_dtypes(self.dtypes))
        require_known("check", self.skip, all_checks())
        require_type("domain", self.domain, Mapping, "a dict of argument names")
        require_known("argument", self.domain, example.leaves)
        for option, known in (("fixed", example.leaves), ("mutated", example.tensors), ("no_grad", example.tensors)):
            object.__setattr__(self, option, require_known("argument", getattr(self, option), known))
        for what, names, valid in (("layout", self.layouts, LAYOUTS), ("kind of values", self.values, KINDS)):
            by_argument = names if isinstance(names, Mapping) else dict.fromkeys(example.tensors, names)
            require_known("tensor argument", by_argument, example.tensors)
            for each in by_argument.values():
                require_known(what, each, valid)
        require_type("tolerance", self.tolerance, Tolerance | None, "an opcheck.Tolerance")
        require_type("name", self.name, str, "text")
        require_type("sizes", self.sizes, Mapping, "a dict of size names")
        for name, limits in self.sizes.items():
            require_type(
                f"sizes[{name!r}]", limits, int | Mapping, "a whole number, or limits such as {'min': 1, 'max': 8}"
            )
        if type(self.min_size) is not int or self.min_size < 0:
            raise UsageError(f"min_size must be a whole number of at least 0, not {self.min_size!r}")

    def applied(self, spec: Spec) -> Spec:
        require_known("size", self.sizes, spec.sizes)
        sizes = {name: self._size(size) for name, size in spec.sizes.items()}

        def argument(path: str, leaf: Any) -> Any:
            leaf = with_sizes(self.domain.get(path, leaf), sizes if path not in self.domain else {})
            if isinstance(leaf, OneOf) and path in self.fixed:
                return OneOf(leaf.choices[0])
            return leaf.but(**self._options(path)) if isinstance(leaf, Tensor) else leaf

        changed = replace(
            spec,
            args=map_arguments(argument, spec.args),
            kwargs=map_arguments(argument, spec.kwargs),
            tolerance=self.tolerance or spec.tolerance,
            random=self.random,
            skip=self.skip,
            name=self.name or _text_of_lambda(spec.op),
        )
        example = spec.example
        keeps_example = example and example.inputs.keys() == changed.params.keys() and admits(changed, example)
        overridden = self.domain or self.sizes or self.layouts or self.dtypes or self.min_size
        return changed if keeps_example or not overridden else replace(changed, example=None)

    def _size(self, size: Size) -> Size:
        given = self.sizes.get(size.name, {})
        limits = (
            {"choices": [given], "multiple_of": 1, "min": 0, "max": None, "optional": False}
            if isinstance(given, int)
            else dict(given)
        )
        require_known("limit of a size", limits, list(Size.__dataclass_fields__)[1:])
        limited = replace(size, **{"min": max(size.min, self.min_size), "example": None, **limits})
        if "example" in limits or size.plain is None:
            return limited
        return replace(limited, example=limited.nearest(size.plain))

    def _options(self, name: str) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for option, names in (("layouts", self.layouts), ("values", self.values)):
            own = names.get(name) if isinstance(names, Mapping) else names
            options |= {} if own is None else {option: own}
        options |= {"optional": False, "broadcast": (), "mixed": False} if name in self.fixed else {}
        return options | ({"grad": False} if name in self.no_grad else {})


def _text_of_lambda(op: Any) -> str:
    """As a name, so that the known failures and saved cases of one lambda do not apply to every other."""
    if not (isinstance(op, FunctionType) and op.__name__ == "<lambda>" and (node := syntax_of(op))):
        return ""
    text = ast.unparse(node)
    return text if len(text) <= 60 else f"{text[:50]}... {zlib.crc32(text.encode()):08x}"
