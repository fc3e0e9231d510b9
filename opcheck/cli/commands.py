"""run, list and replay."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opcheck.cli import options
from opcheck.cli.steps import finish, load_torch, report_files, reporting_an_early_stop, settings_from
from opcheck.project.config import batch_axes


def run(
    targets: Annotated[list[str], typer.Argument(help=options.TARGET, metavar="TARGET...")],
    compile: options.Compile = None,
    strict: options.Strict = None,
    scope: options.Scope = None,
    deterministic: options.Deterministic = None,
    batch_invariant: options.BatchInvariant = None,
    device: options.Device = "cpu",
    seed: options.Seed = None,
    effort: options.Effort = None,
    max_examples: options.MaxExamples = None,
    max_elements: options.MaxElements = None,
    check: options.Checks = None,
    timeout: options.Timeout = None,
    isolation: options.Isolation = None,
    jobs: options.Jobs = None,
    time_budget: options.TimeBudget = None,
    folder: options.Folder = None,
    verbose: options.Verbose = False,
    json: options.Json = None,
    junit: options.Junit = None,
    html: options.Html = None,
    write_known: options.WriteKnown = False,
) -> None:
    """Search specs for faults."""
    with reporting_an_early_stop(json=json, junit=junit, html=html) as paths:
        started = load_torch()
        from opcheck.engine import run_spec
        from opcheck.report.progress import showing_progress
        from opcheck.report.report import Report
        from opcheck.source.targets import load

        # First, since the module of a spec may define a check that an option names.
        specs = {spec.address: spec for target in targets for spec in load(target)}
    settings = settings_from(
        started,
        compile=compile,
        strict=strict,
        scope=scope,
        deterministic=deterministic,
        batch_invariant=batch_axes(batch_invariant),
        device=device,
        seed=seed,
        effort=effort,
        max_examples=max_examples,
        max_elements=max_elements,
        checks=check or None,
        timeout=timeout,
        isolation=isolation,
        jobs=jobs,
        time_budget=time_budget,
        folder=folder,
    )
    files = report_files(paths, write_known=write_known)
    report = Report()
    with showing_progress(Console(stderr=True)) as progress:
        for position, spec in enumerate(specs.values()):
            share = settings.ends.share(1 / (len(specs) - position))  # what one spec leaves goes to the rest
            report.runs.append(run_spec(spec, replace(settings, deadline=share), progress))
            if report.runs[-1].interrupted:
                break
    finish(report, files, verbose)


def list_specs(target: Annotated[str | None, typer.Argument(help=options.TARGET)] = None) -> None:
    """Show the built-in specs, or those of a target."""
    load_torch()
    from opcheck.source.targets import built_in, load
    from opcheck.support.text import printable

    for spec in [spec for name in ([target] if target else built_in()) for spec in load(name)]:
        typer.echo(printable(f"{spec.title:<28} ({', '.join([*spec.args, *spec.kwargs])})"))


def replay(
    file: Annotated[Path, typer.Argument(help="A saved case, or a folder of them.")],
    device: Annotated[str | None, typer.Option(help="Default: the device that the case was saved on.")] = None,
    timeout: options.Timeout = None,
    isolation: options.Isolation = None,
    verbose: options.Verbose = False,
    json: options.Json = None,
    junit: options.Junit = None,
    html: options.Html = None,
) -> None:
    """Run saved cases again."""
    with reporting_an_early_stop(json=json, junit=junit, html=html) as paths:
        started = load_torch()
    from opcheck.engine.replay import case_files, replay
    from opcheck.report.report import Report

    settings = settings_from(started, timeout=timeout, isolation=isolation)
    files = report_files(paths)
    report = Report()
    for path in case_files(file):
        report.runs.append(replay(path, settings, device))
        if report.runs[-1].interrupted:
            break
    finish(report, files, verbose)
