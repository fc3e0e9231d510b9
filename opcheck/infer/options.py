"""The options of `opcheck.check`: refusing wrong ones, and the name of an op that is given none."""

from __future__ import annotations

import ast
import zlib
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from opcheck.case import KINDS, LAYOUTS
from opcheck.checks.registry import all_checks
from opcheck.domain import as_dtypes
from opcheck.errors import UsageError, require_known, require_type
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.model.spec import Tolerance
from opcheck.source.lookup import syntax_of


def validate(options: Overrides, example: Example) -> None:
    """Refuse what is wrong before any time is spent on probing."""
    object.__setattr__(options, "dtypes", as_dtypes(options.dtypes))
    require_known("check", options.skip, all_checks())
    require_type("domain", options.domain, Mapping, "a dict of argument names")
    require_known("argument", options.domain, example.leaves)
    for option, known in (
        ("fixed", example.leaves | example.left_out),
        ("seeds", example.leaves),
        ("mutated", example.tensors),
        ("no_grad", example.tensors),
    ):
        object.__setattr__(options, option, require_known("argument", getattr(options, option), known))
    for what, names, valid in (("layout", options.layouts, LAYOUTS), ("kind of values", options.values, KINDS)):
        by_argument = names if isinstance(names, Mapping) else dict.fromkeys(example.tensors, names)
        require_known("tensor argument", by_argument, example.tensors)
        for each in by_argument.values():
            require_known(what, each, valid)
    require_type("tolerance", options.tolerance, Tolerance | None, "an opcheck.Tolerance")
    require_type("name", options.name, str, "text")
    require_type("sizes", options.sizes, Mapping, "a dict of size names")
    for name, limits in options.sizes.items():
        require_type(
            f"sizes[{name!r}]", limits, int | Mapping, "a whole number, or limits such as {'min': 1, 'max': 8}"
        )
    if type(options.min_size) is not int or options.min_size < 0:
        raise UsageError(f"min_size must be a whole number of at least 0, not {options.min_size!r}")


def text_of_lambda(op: Any) -> str:
    """As a name, so that the known failures and saved cases of one lambda do not apply to every other."""
    if not (isinstance(op, FunctionType) and op.__name__ == "<lambda>" and (node := syntax_of(op))):
        return ""
    text = ast.unparse(node)
    return text if len(text) <= 60 else f"{text[:50]}... {zlib.crc32(text.encode()):08x}"
