"""A spec as Python source: for the user to edit, for a saved case to name, and for a clean process to load."""

from __future__ import annotations

import dataclasses
import keyword
from collections.abc import Callable
from typing import Any

from opcheck.domain import Formula, OneOf, Size, Tensor
from opcheck.source.objects import Module, literal
from opcheck.spec import Spec, Tolerance


def spec_source(spec: Spec, placeholders: bool = False) -> str:
    """A file that defines `spec`. An object that has no source raises Unreachable, or gets a placeholder."""
    module = Module()
    foreign = module.or_placeholder if placeholders else module.expression

    def source(value: Any) -> str:
        if isinstance(value, Size | Formula | Tensor | OneOf | Tolerance):
            return written(
                value,
                source,
                size=lambda size: f"size.{size.name}" if _is_name(size.name) else f"getattr(size, {size.name!r})",
            )
        return literal(value, source) or foreign(value)

    lines = [f"    {source(spec.op)},", f"    {source(spec.reference)},"]
    for name in ("args", "kwargs"):
        if arguments := getattr(spec, name):
            lines += [
                f"    {name}={{",
                *(f"        {key!r}: {source(value)}," for key, value in arguments.items()),
                "    },",
            ]
    options = _changed(
        dataclasses.replace(spec, name=spec.title), "op", "reference", "args", "kwargs", "example", "address"
    )
    lines += [f"    {name}={source(value)}," for name, value in options.items()]
    sizes = [f"    {name!r}: {definition(size)}," for name, size in spec.sizes.items()]
    module.imports |= {
        "from types import SimpleNamespace": None,
        "from opcheck import OneOf, Size, SparseTensor, Spec, Tensor, Tolerance": None,
    }
    return "\n".join(
        [module.text(), "", "size = SimpleNamespace(**{", *sizes, "})", "", "spec = Spec(", *lines, ")", ""]
    )


def domain_lines(spec: Spec) -> list[str]:
    """The arguments and sizes of a spec, in brief."""

    def source(value: Any) -> str:
        if isinstance(value, Size | Formula | Tensor | OneOf):
            return written(value, source, size=lambda size: size.name)
        return "the example's values" if callable(value) else str(literal(value, source))

    lines = [f"{name} = {source(param)}" for name, param in spec.params.items()]
    limited = (size for size in spec.sizes.values() if _changed(size, "name", "example"))
    lines += [definition(dataclasses.replace(size, example=None)) for size in limited]
    return [*lines, f"dtypes = {list(spec.dtypes)}"]


def spec_from_source(source: str) -> Spec:
    scope: dict[str, Any] = {"__name__": "opcheck_spec"}
    exec(compile(source, "<spec>", "exec"), scope)
    return scope["spec"]


def definition(size: Size) -> str:
    return (
        f"Size({', '.join([repr(size.name), *(f'{key}={value!r}' for key, value in _changed(size, 'name').items())])})"
    )


def written(value: Any, source: Callable[[Any], str], size: Callable[[Size], str]) -> str:
    """One of the words of `opcheck.domain`, as the user would type it."""
    if isinstance(value, Size | Formula):
        formula = Formula.of(value)
        if not formula.factors:
            return str(formula.constant)
        product = " * ".join([str(formula.scale)] * (formula.scale != 1) + [size(factor) for factor in formula.factors])
        return (
            f"{product} {'+' if formula.constant > 0 else '-'} {abs(formula.constant)}" if formula.constant else product
        )
    positional = value.choices if isinstance(value, OneOf) else getattr(value, "dims", ())
    options = (f"{name}={source(option)}" for name, option in _changed(value, "dims", "choices").items())
    return f"{type(value).__name__}({', '.join([*map(source, positional), *options])})"


def _changed(instance: Any, *left_out: str) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    changed = {}
    for field in dataclasses.fields(instance):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.name not in left_out and (value := getattr(instance, field.name)) is not default and value != default:
            changed[field.name] = value
    return changed


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
