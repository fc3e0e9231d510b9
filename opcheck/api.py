"""`opcheck.check`: a verdict on an op from one example call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcheck.engine import Settings, run_spec
from opcheck.errors import ConformanceError, Interrupted, UsageError, require_known
from opcheck.infer import infer
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.model.findings import Run
from opcheck.model.kinds import Gap
from opcheck.project import host, known
from opcheck.project.config import Config
from opcheck.report.digesting import digest_of
from opcheck.report.report import Report
from opcheck.source.spec_file import domain_lines
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.workers.limits import OutOfTime
from opcheck.workers.spares import sharing_spares

# Without `compile` a verdict should take about a second. With it, the compiler's time dwarfs a longer search.
QUICK_EXAMPLES, COMPILE_EXAMPLES, GRAPHS = 110, 400, 6
_SETTINGS = ("effort", "checks", "timeout", "isolation", "folder", "max_graphs")


def check(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    compile: bool | None = None,
    strict: bool | None = None,
    seed: int | None = None,
    max_examples: int | None = None,
    jobs: int | None = None,
    time_budget: float | None = None,
    max_elements: int | None = None,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """Search around `op(*args, **kwargs)` for an input that breaks the op.

    `reference` takes the same arguments and gives the right result; where it raises, an input is outside the domain.
    What the op cleanly refuses is a limit, listed in `report.limits`. With `strict` it is a finding.
    `jobs` cases run side by side, by default one. With `time_budget`, the search ends after so many seconds.
    `max_elements` is the most that one tensor may have, apart from the example's own.
    Findings raise `ConformanceError`, unless `raise_exception` is false. A wrong call raises `UsageError`.

    Options that narrow the inferred domain: `dtypes`, `layouts`, `values`, `sizes`, `min_size`, `fixed`, `domain`.
    Options that describe the op: `mutated`, `no_grad`, `random`, `tolerance`, `name`.
    Options for the run: `effort`, `checks`, `skip`, `timeout`, `isolation`, `folder`, `max_graphs`.
    What is not given comes from pytest's options, then from `[tool.opcheck]`, whose known failures do not raise.
    """
    __tracebackhide__ = True
    try:
        overrides = [field.name for field in dataclasses.fields(Overrides)]
        require_known("option", options, [*check.__kwdefaults__, *overrides, *_SETTINGS])  # type: ignore[misc]
        example = Example.of(op, args, kwargs, reference)
        for_run = {name: options.pop(name) for name in _SETTINGS if name in options}
        for_run |= {"compile": compile, "strict": strict, "seed": seed, "max_examples": max_examples}
        settings = settings_for(
            example.device, jobs=jobs, time_budget=time_budget, max_elements=max_elements, **for_run
        )
        with sigterm_as_interrupt(), sharing_spares():
            run = _infer_and_run(example, Overrides(**options), settings.started())
    except UsageError as error:
        raise error.with_traceback(None) from error.__cause__  # the mistake is the caller's, and so is the place
    return conclude(Report([run]), raise_exception)


def _infer_and_run(example: Example, overrides: Overrides, settings: Settings) -> Run:
    def unsearched(**why: Any) -> Run:
        return Run(
            dataclasses.replace(example.open_spec(()), name=overrides.name), settings.device, settings.seed, **why
        )

    try:
        inference = infer(example, overrides, settings)
    except OutOfTime:
        return unsearched(gap=Gap.OUT_OF_TIME, unchecked="the time budget ran out before the search", cut_short=True)
    except KeyboardInterrupt:
        return unsearched(interrupted=True)
    run = run_spec(inference.spec, settings)
    run.domain = domain_lines(inference.spec)
    run.notes[:0] = inference.notes
    return run


def settings_for(device: str, **options: Any) -> Settings:
    """The settings of a call from Python, whose options are laid over pytest's and the project's."""
    config = _config().but(**options)
    if config.sets_effort:
        return config.settings(device=device)
    examples = COMPILE_EXAMPLES if config.options.get("compile") else QUICK_EXAMPLES
    return config.settings(device=device, max_examples=examples, max_graphs=GRAPHS)


def conclude(report: Report, raise_exception: bool) -> Report:
    """Set known failures apart, tell pytest, and raise what is due."""
    __tracebackhide__ = True
    entries = _config().known_failures
    for run in report.runs:
        known.set_apart(run, entries)
    if test := host.current():
        test.reports.append(report)  # another test may yet meet an entry, so pytest says at its end which are stale
    elif entries:
        report.stale = known.stale(entries, [digest_of(run) for run in report.runs])
    if any(run.interrupted for run in report.runs):
        raise Interrupted(report)
    if raise_exception and report.findings:
        raise ConformanceError(str(report), report)
    if raise_exception and not report.ok:
        raise UsageError(str(report))
    return report


def _config() -> Config:
    return test.config if (test := host.current()) else Config.load(Path.cwd())
