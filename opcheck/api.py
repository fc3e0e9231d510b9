"""`opcheck.check`: a verdict on an op from one example call."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcheck.checks.registry import check_from
from opcheck.compat import start_hypothesis
from opcheck.engine import Settings, run_spec
from opcheck.engine.search import Progress
from opcheck.errors import ConformanceError, Interrupted, UsageError, require_known, require_type
from opcheck.infer import as_given, infer
from opcheck.infer.example import Example
from opcheck.inputs.overrides import Overrides
from opcheck.model.findings import Run
from opcheck.model.kinds import Gap
from opcheck.model.scope import Scope
from opcheck.model.spec import require_batch_axes
from opcheck.project import host, known
from opcheck.project.config import Config
from opcheck.report.digesting import digest_of
from opcheck.report.progress import progress_on_a_terminal
from opcheck.report.report import Report
from opcheck.source.spec_file import domain_lines
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.trial.settings import without_autocast
from opcheck.workers.limits import OutOfTime
from opcheck.workers.spares import sharing_spares
from opcheck.workers.template import base_template
from opcheck.workers.used import reusing_workers

# Without `compile` a verdict should take about a second. With it, the compiler's time dwarfs a longer search.
DEFAULT_EXAMPLES, COMPILE_EXAMPLES, GRAPHS = 110, 400, 6
_SETTINGS = (
    *("scope", "compile", "strict", "deterministic", "batch_invariant", "checks", "seed", "effort", "max_examples"),
    *("max_graphs", "max_elements", "jobs", "time_budget", "timeout", "isolation", "folder"),
)


def check(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    examples: Sequence[tuple[Sequence[Any], Mapping[str, Any] | None]] = (),
    scope: str | None = None,
    batch_invariant: Mapping[str, int] | None = None,
    deterministic: bool | None = None,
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

    What is not given comes from pytest's options, then from `[tool.opcheck]`, whose known failures do not raise.

    Args:
        reference: Takes the same arguments and gives the right result. Where it raises, a call is outside the domain.
        examples: More calls that work, each as `(args, kwargs)`. What all of them show is kept, and the rest varies.
        scope: How far to search: "example", "values", "beyond" or, by default, "extreme".
        batch_invariant: With `{"x": 0}`, each row of that axis must get the same bits in any batch.
        deterministic: A call must give the same bits every time.
        compile: Also check the op under Inductor and `torch.export`.
        strict: Limits and assumptions are findings too.
        jobs: So many cases run side by side, by default one on each free core.
        time_budget: Ends the search after so many seconds.
        max_elements: The most that one tensor may have, apart from the example's own.
        **options: To narrow the domain: `dtypes`, `layouts`, `values`, `sizes`, `min_size`, `fixed`, `domain`.
            To describe the op: `mutated`, `no_grad`, `random`, `seeds`, `tolerance`, `name`.
            For the run: `effort`, `checks`, `skip`, `timeout`, `isolation`, `folder`, `max_graphs`.
            A function among the `checks` is a check for this call alone, written as for `define_check`.

    Raises:
        ConformanceError: There are findings, and `raise_exception` is true.
        UsageError: The call is wrong, or nothing could be checked.

    Examples:
        >>> report = opcheck.check(torch.abs, (torch.rand(4, 8),), reference=torch.relu, raise_exception=False)
        >>> [(finding.check, finding.scope.value) for finding in report.findings]
        [('dense', 'values')]
    """
    __tracebackhide__ = True
    options |= {"batch_invariant": batch_invariant, "deterministic": deterministic, "scope": scope, "strict": strict}
    options |= {"compile": compile, "seed": seed, "max_examples": max_examples, "max_elements": max_elements}
    options |= {"reference": reference, "jobs": jobs, "time_budget": time_budget}
    try:
        runs = runs_around(op, [(args, kwargs), *_pairs(examples)], options)
    except UsageError as error:
        raise error.with_traceback(None) from error.__cause__  # the mistake is the caller's, and so is the place
    return conclude(Report(runs), raise_exception)


def runs_around(op: Callable[..., Any], examples: Sequence[Any], options: Mapping[str, Any]) -> list[Run]:
    """`examples` are pairs of args and kwargs, and `options` are the other keywords of `check`."""
    overrides = [field.name for field in dataclasses.fields(Overrides)]
    require_known("option", options, ["reference", *overrides, *_SETTINGS])
    given = [Example.of(op, args, kwargs, options.get("reference")) for args, kwargs in examples]
    if (axes := options.get("batch_invariant")) is not None:
        require_batch_axes(axes, {name: t.dim() for each in given for name, t in each.tensors.items()})
    if given[0].device != "cpu":  # it takes seconds to start, and nothing can be done without it
        base_template(os.getpid())
        start_hypothesis()  # meanwhile
    settings = settings_for(given[0].device, **{name: options[name] for name in _SETTINGS if name in options})
    overridden = Overrides(**{name: options[name] for name in overrides if name in options})
    with (
        sigterm_as_interrupt(),
        sharing_spares(),
        reusing_workers(),
        without_autocast(),
        progress_on_a_terminal() as progress,
    ):
        return _search_around(given, overridden, settings.started(), progress)


def _pairs(examples: Any) -> Sequence[Any]:
    require_type("examples", examples, list | tuple, "a list of (args, kwargs)")
    for each in examples:
        if not (isinstance(each, list | tuple) and len(each) == 2 and isinstance(each[0], list | tuple)):
            raise UsageError("each of the examples must be a pair of args and kwargs, as in ((x, w), {})")
    return examples


def _search_around(
    examples: list[Example], overrides: Overrides, settings: Settings, progress: Progress | None
) -> list[Run]:
    """One spec takes in every example that it can. One with other arguments than the first's begins another."""
    runs: list[Run] = []
    if shorter := examples[0].shortened():  # the long one is only run, and `lists` goes from the short one to others
        whole = dataclasses.replace(settings, scope=Scope.EXAMPLE, checks=[n for n in settings.checks if n != "lists"])
        runs.append(run_spec(as_given(examples[0], overrides, whole).spec, whole, progress))
        examples = [shorter, *(each.shortened() or each for each in examples[1:])] * (not runs[0].findings)
    waiting = examples
    while waiting and not any(run.interrupted or run.cut_short for run in runs):
        run, left_over = _infer_and_run(
            waiting[0], [each for each in examples if each is not waiting[0]], overrides, settings, progress
        )
        waiting = [each for each in waiting[1:] if any(each is other for other in left_over)]
        causes = {(finding.check, finding.cause) for earlier in runs for finding in earlier.findings}
        run.findings = [finding for finding in run.findings if (finding.check, finding.cause) not in causes]
        runs.append(run)
    _pool_coverage(runs)
    return runs


def _pool_coverage(runs: list[Run]) -> None:
    """A path that the search around one example has taken is not left out."""
    pooled = Report(runs).coverage
    for run in runs:
        others = [what for what in run.left_out if what not in run.coverage.left_out]
        run.coverage.merge(pooled)
        run.left_out = others + run.coverage.left_out


def _infer_and_run(
    example: Example, others: list[Example], overrides: Overrides, settings: Settings, progress: Progress | None
) -> tuple[Run, list[Example]]:
    """Returns the examples that are left over too."""

    def unsearched(**why: Any) -> tuple[Run, list[Example]]:
        spec = dataclasses.replace(example.open_spec(()), name=overrides.name)
        return Run(spec, settings.device, settings.seed, **why), others

    try:
        inference = infer(example, overrides, settings, others)
    except OutOfTime:
        return unsearched(gap=Gap.OUT_OF_TIME, unchecked="the time budget ran out before the search", cut_short=True)
    except KeyboardInterrupt:
        return unsearched(interrupted=True)
    run = run_spec(inference.spec, settings, progress)
    run.left_out[:0] = inference.left_out
    run.domain = domain_lines(inference.spec)
    run.notes[:0] = inference.notes
    return run, inference.left_over


def settings_for(device: str, **options: Any) -> Settings:
    """The settings of a call from Python, whose options are laid over pytest's and the project's."""
    if isinstance(checks := options.get("checks"), list | tuple):
        options["checks"] = [each for each in checks if not callable(each)]
        options["own_checks"] = [check_from(each) for each in checks if callable(each)]
    config = project_config().but(**options)
    if config.sets_effort:
        return config.settings(device=device)
    examples = COMPILE_EXAMPLES if config.options.get("compile") else DEFAULT_EXAMPLES
    return config.settings(device=device, max_examples=examples, max_graphs=GRAPHS)


def conclude(report: Report, raise_exception: bool) -> Report:
    """Set known failures apart, tell pytest, and raise what is due."""
    __tracebackhide__ = True
    entries = project_config().known_failures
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


def project_config() -> Config:
    return test.config if (test := host.current()) else Config.load(Path.cwd())
