"""Finds the input that breaks a PyTorch operator.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from opcheck.errors import ConformanceError, UsageError
from opcheck.support.garbage import no_garbage_collection

if TYPE_CHECKING:
    from opcheck import strategies
    from opcheck.api import check
    from opcheck.checks.registry import define_check
    from opcheck.domain import Computed, OneOf, Size, SparseTensor, Tensor, batch, ceil_div
    from opcheck.model.endings import Skip
    from opcheck.model.spec import Spec, Tolerance
    from opcheck.report.report import Finding, Limit, Report
    from opcheck.suites.audit.api import check_solutions
    from opcheck.suites.model import check_model
    from opcheck.suites.record import record
    from opcheck.suites.subclass import check_subclass

__all__ = [
    "Computed",
    "ConformanceError",
    "Finding",
    "Limit",
    "OneOf",
    "Report",
    "Size",
    "Skip",
    "SparseTensor",
    "Spec",
    "Tensor",
    "Tolerance",
    "UsageError",
    "batch",
    "ceil_div",
    "check",
    "check_model",
    "check_solutions",
    "check_subclass",
    "define_check",
    "record",
    "strategies",
]

# Imported on first use, so that `--help` and pytest's start-up do not wait for torch.
_HOMES = {
    "api": ("check",),
    "model.endings": ("Skip",),
    "checks.registry": ("define_check",),
    "domain": ("Computed", "OneOf", "Size", "SparseTensor", "Tensor", "batch", "ceil_div"),
    "report.report": ("Finding", "Limit", "Report"),
    "model.spec": ("Spec", "Tolerance"),
    "suites.audit.api": ("check_solutions",),
    "suites.model": ("check_model",),
    "suites.record": ("record",),
    "suites.subclass": ("check_subclass",),
}


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module("opcheck.strategies")
    for module, names in _HOMES.items():
        if name in names:
            with no_garbage_collection():
                globals()[name] = getattr(importlib.import_module(f"opcheck.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'opcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
