"""`opcheck.check_subclass`: a tensor subclass against its own dense form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.api import conclude, settings_for
from opcheck.errors import UsageError, require_known
from opcheck.suites.subclass.report import SubclassReport
from opcheck.suites.subclass.suite import OPS, Suite
from opcheck.suites.subclass.survey import survey
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.support.tensors import is_plain
from opcheck.workers.spares import sharing_spares

EXAMPLES, GRAPHS = 150, 2  # at most, for each call
_SETTINGS = ("max_examples", "max_graphs", "timeout", "isolation", "jobs", "time_budget", "folder")


def check_subclass(
    make: Callable[[torch.Tensor], torch.Tensor],
    example: torch.Tensor,
    *,
    to_dense: Callable[[Any], torch.Tensor] | None = None,
    compile: bool | None = None,
    seed: int | None = None,
    raise_exception: bool = True,
    ops: Sequence[str] = OPS,
    skip: Sequence[str] = (),
    **options: Any,
) -> SubclassReport:
    """Check views, copies, serialization, tracing and products of what `make` returns for tensors like `example`.

    `to_dense` gives an instance's values; by default its own `to_dense` or `dequantize` does. An op that raises
    `NotImplementedError` goes in `report.support`. Findings raise `ConformanceError`, unless `raise_exception` is off.

    `ops` and `skip` choose ops by name.
    Options for the run: `max_examples`, `max_graphs`, `timeout`, `isolation`, `jobs`, `time_budget`, `folder`.

    Examples:
        >>> example = impl.prune_2_4(torch.randn(16, 32))
        >>> opcheck.check_subclass(impl.to_sparse_semi_structured, example, ops=["t", "clone"]).ok
        True
    """
    __tracebackhide__ = True
    require_known("option", options, _SETTINGS)
    left_out = require_known("op", skip, OPS)
    ops = [op for op in require_known("op", ops, OPS) if op not in left_out]
    _validate(make, example, to_dense)
    given = {"max_examples": EXAMPLES, "max_graphs": GRAPHS} | {k: v for k, v in options.items() if v is not None}
    settings = settings_for(str(example.device), compile=compile, seed=seed, **given).started()
    example = example.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    with sigterm_as_interrupt(), sharing_spares():
        found = survey(make, to_dense, example, settings)
        report = Suite((make, to_dense, found.loss), example, found, settings).run(ops)
    conclude(report, raise_exception)
    return report


def _validate(make: Any, example: Any, to_dense: Any) -> None:
    if not callable(make):
        raise UsageError(f"make must be a function from a dense tensor to the subclass, not a {type(make).__name__}")
    if to_dense is not None and not callable(to_dense):
        raise UsageError(f"to_dense must be a function from the subclass to a dense tensor, not {to_dense!r}")
    if type(example) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(example):
        raise UsageError(f"the example must be a plain dense tensor to give to make, not a {type(example).__name__}")
    if example.is_meta or not example.numel() or not example.dim():
        raise UsageError(f"the example needs real values in at least one dimension; it is {example!r}")
    if not example.isfinite().all():
        raise UsageError("the example must hold finite values only")
