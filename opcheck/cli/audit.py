"""audit."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opcheck.cli import options
from opcheck.cli.steps import load_torch, report_files, reporting_an_early_stop, settings_from
from opcheck.errors import require_known
from opcheck.files import require_writable
from opcheck.project import known
from opcheck.reporting.digest import Digest
from opcheck.reporting.formats import write_reports

Solutions = Annotated[list[Path], typer.Argument(help="Files that define ModelNew, or folders.", metavar="SOLUTION...")]
Problem = Annotated[
    Path | None, typer.Option(help="Default: the solution's file holds its problem.", metavar="FILE_OR_FOLDER")
]
Reach = Annotated[str, typer.Option("--scope", help="How far to search: example, values or beyond.")]
Device = Annotated[str | None, typer.Option(help="Default: cuda if there is a GPU, and otherwise cpu.")]
Jobs = Annotated[int | None, typer.Option(help="Solutions to audit at once. Default: one for each core, up to 8.")]
MaxExamples = Annotated[int | None, typer.Option(help="Calls to draw for each solution. Default: 50.")]
Effort = Annotated[str | None, typer.Option(help="As many calls for each solution as quick, ci or nightly gives.")]

MOST_JOBS = 8  # by default; each holds a few CUDA contexts and a problem's tensors


def audit(
    solutions: Solutions,
    problem: Problem = None,
    scope: Reach = "beyond",
    jobs: Jobs = None,
    compile: options.Compile = None,
    strict: options.Strict = None,
    device: Device = None,
    seed: options.Seed = None,
    effort: Effort = None,
    max_examples: MaxExamples = None,
    max_elements: options.MaxElements = None,
    check: options.Checks = None,
    timeout: options.Timeout = None,
    isolation: options.Isolation = None,
    time_budget: options.TimeBudget = None,
    folder: options.Folder = None,
    json: options.Json = None,
    junit: options.Junit = None,
    html: options.Html = None,
    write_known: options.WriteKnown = False,
) -> None:
    """Check solutions in KernelBench's format. They are executed, with no sandbox. An interrupted audit resumes."""
    with reporting_an_early_stop(json=json, junit=junit, html=html) as paths:
        started = load_torch()
    from opcheck.audit.base import Scope
    from opcheck.audit.batch import Audit, default_settings
    from opcheck.audit.display import show
    from opcheck.audit.pairing import entries
    from opcheck.sweep.display import showing_progress
    from opcheck.workers.lanes import usable_cores

    require_known("scope", scope, map(str, Scope))
    rows = entries(solutions, problem)
    settings = settings_from(
        started,
        default_settings() | {"jobs": min(usable_cores(), MOST_JOBS)},
        jobs=jobs,
        compile=compile,
        strict=strict,
        device=device,
        seed=seed,
        effort=effort,
        max_examples=max_examples,
        max_elements=max_elements,
        checks=check or None,
        timeout=timeout,
        isolation=isolation,
        time_budget=time_budget,
        folder=folder,
    )
    files = report_files(paths, write_known=write_known)
    require_writable(settings.folder / "journal")
    job = Audit(rows, Scope(scope), settings, files.config.known_failures)
    with showing_progress(Console(stderr=True), "audit") as progress:
        digest = Digest(job.run(progress))
    digest = replace(digest, stale=known.stale(files.config.known_failures, digest.runs))
    show(digest, job.resumed, Console())
    write_reports(digest, files.reports)
    if write_known:
        typer.echo(known.write(files.config.path, digest.findings))
    if job.complete:
        job.journal.remove()
    interrupted = any(run.interrupted for run in digest.runs)
    raise typer.Exit(1 if digest.findings else 130 if interrupted else 0 if digest.ok else 2)
