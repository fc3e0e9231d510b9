"""audit."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli import options
from opcheck.cli.steps import (
    exit_after_batch,
    load_torch,
    report_files,
    reporting_an_early_stop,
    run_batch,
    settings_from,
)

Solutions = Annotated[list[Path], typer.Argument(help="Solutions, or folders that hold some.", metavar="PATH...")]
Problem = Annotated[
    Path | None, typer.Option(help="Default: in the solution's file, or beside it.", metavar="FILE_OR_FOLDER")
]
Scope = Annotated[str | None, typer.Option(help="How far to search: example, values, beyond or extreme.")]
Precision = Annotated[str | None, typer.Option(help="Cast a KernelBench problem to fp32, fp16 or bf16.")]
Device = Annotated[str | None, typer.Option(help="Default: cuda if there is a GPU, and otherwise cpu.")]
Jobs = Annotated[
    int | None, typer.Option(help="Solutions to audit at once. Default: one for each core that has memory.")
]
MaxExamples = Annotated[int | None, typer.Option(help="Calls to draw for each solution. Default: 50.")]
Effort = Annotated[str | None, typer.Option(help="As many calls for each solution as quick, ci or nightly gives.")]


def audit(
    solutions: Solutions,
    problem: Problem = None,
    scope: Scope = None,
    precision: Precision = None,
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
    """Check generated kernels: KernelBench, FlashInfer-Bench, SOL-ExecBench or GPU MODE. They run with no sandbox."""
    with reporting_an_early_stop(json=json, junit=junit, html=html) as paths:
        started = load_torch()
    from opcheck.suites.audit.batch import Audit, default_settings
    from opcheck.suites.audit.display import show
    from opcheck.suites.audit.pairing import entries
    from opcheck.workers.jobs import default_lanes

    rows = entries(solutions, problem, precision or "")
    defaults = default_settings()
    settings = settings_from(
        started,
        defaults | {"jobs": default_lanes(device or defaults["device"])},
        scope=scope,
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
    job = Audit(rows, settings, files.config.known_failures)
    digest = run_batch(job, "audit", show, files)
    exit_after_batch(digest, digest.ok)
