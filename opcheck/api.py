"""`opcheck.check`: a verdict on an op from one example call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opcheck.engine import Settings, run_spec
from opcheck.errors import ConformanceError, UsageError, require_known
from opcheck.infer import infer
from opcheck.infer.example import Example
from opcheck.infer.overrides import Overrides
from opcheck.report import Report
from opcheck.source.spec_file import domain_lines

# Without `compile` a verdict should take about a second. With it, the compiler's time dwarfs a longer search.
QUICK_EXAMPLES, COMPILE_EXAMPLES, GRAPHS = 110, 400, 5
_SETTINGS = ("checks", "timeout", "isolation", "folder", "max_graphs")


def check(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    compile: bool = False,
    seed: int | None = None,
    max_examples: int | None = None,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """Search around `op(*args, **kwargs)` for an input that breaks the op.

    `reference` takes the same arguments and gives the right result; where it raises, an input is outside the domain.
    Findings raise `ConformanceError`, unless `raise_exception` is false. A wrong call raises `UsageError`.

    Options that narrow the inferred domain: `dtypes`, `layouts`, `values`, `sizes`, `min_size`, `fixed`, `domain`.
    Options that describe the op: `mutated`, `no_grad`, `random`, `tolerance`, `name`.
    Options for the run: `checks`, `skip`, `timeout`, `isolation`, `folder`, `max_graphs`.
    """
    __tracebackhide__ = True
    require_known("option", options, [*(field.name for field in dataclasses.fields(Overrides)), *_SETTINGS])
    example = Example.of(op, args, kwargs, reference)
    settings = Settings(
        compile=compile,
        device=example.device,
        seed=0 if seed is None else seed,
        max_examples=(COMPILE_EXAMPLES if compile else QUICK_EXAMPLES) if max_examples is None else max_examples,
        **{"max_graphs": GRAPHS if max_examples is None else None}
        | {name: options.pop(name) for name in _SETTINGS if name in options},
    )
    inference = infer(example, Overrides(**options), settings)
    run = run_spec(inference.spec, settings)
    run.domain, run.notes = domain_lines(inference.spec), inference.notes + run.notes
    return conclude(Report([run]), raise_exception)


def conclude(report: Report, raise_exception: bool) -> Report:
    __tracebackhide__ = True
    if any(run.interrupted for run in report.runs):
        raise KeyboardInterrupt(str(report))
    if raise_exception and report.findings:
        raise ConformanceError(str(report), report)
    if raise_exception and not report.ok:
        raise UsageError(str(report))
    return report
