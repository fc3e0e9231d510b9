"""sweep."""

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
from opcheck.errors import UsageError, require_known
from opcheck.model.kinds import Gap

Ops = Annotated[
    list[str] | None, typer.Option(help="OpInfo names, such as add or div.floor_rounding.", metavar="NAME...")
]
Jobs = Annotated[int | None, typer.Option(help="Entries to run at once. Default: one for each core.")]
MaxCalls = Annotated[int | None, typer.Option(help="Calls for each entry, spread over its samples. Default: all.")]
Effort = Annotated[str | None, typer.Option(help="As many calls for each entry as quick, ci or nightly gives.")]
SetupFunction = Annotated[
    str | None, typer.Option(help="A function that turns on the back end to test.", metavar="MODULE:FUNCTION")
]
Against = Annotated[str | None, typer.Option(help="A trusted device, which gives the reference.", metavar="DEVICE")]


def sweep(
    library: Annotated[str, typer.Argument(help="What to sweep: aten.")],
    more_ops: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,  # those after the first
    ops: Ops = None,
    jobs: Jobs = None,
    compile: options.Compile = None,
    device: options.Device = "cpu",
    setup: SetupFunction = None,
    against: Against = None,
    seed: options.Seed = None,
    effort: Effort = None,
    max_examples: MaxCalls = None,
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
    """Check torch's own ops, or a back end's, around their OpInfo samples. An interrupted sweep resumes."""
    require_known("library", library, ["aten"])
    if more_ops and not ops:
        raise UsageError(f"names of ops go after --ops, as in: sweep aten --ops {' '.join(more_ops)}")
    module, _, function = (setup or "").partition(":")
    if setup is not None and not (module.partition(".")[0] and function.isidentifier()):
        raise UsageError(f"--setup takes MODULE:FUNCTION, as in flag_gems:enable, not {setup!r}")

    with reporting_an_early_stop(json=json, junit=junit, html=html) as paths:
        started = load_torch()
    from opcheck.engine.settings import present_device
    from opcheck.suites.sweep import Sweep
    from opcheck.suites.sweep.back_end import Setup
    from opcheck.suites.sweep.display import show
    from opcheck.suites.sweep.samples import Target
    from opcheck.support.cores import usable_cores

    settings = settings_from(
        started,
        {"jobs": usable_cores()},
        jobs=jobs,
        time_budget=time_budget,
        compile=compile,
        device=device,
        seed=seed,
        effort=effort,
        max_examples=max_examples,
        checks=check or None,
        timeout=timeout,
        isolation=isolation,
        folder=folder,
    )
    files = report_files(paths, write_known=write_known)
    max_calls = settings.max_examples if effort or max_examples else None
    target = Target(Setup(module, function, str(Path.cwd())) if setup else None, against and present_device(against))
    job = Sweep(settings, [*(ops or ()), *(more_ops or ())], max_calls, files.config.known_failures, target)
    digest = run_batch(job, "aten", show, files)
    # Some entries exist for another device only, which is no reason to fail a sweep of all.
    is_in_doubt = any(run.gap is Gap.UNCONFIRMED_FAILURES for run in digest.runs)
    passed = digest.ok if ops else job.complete and not is_in_doubt and any(run.ok for run in digest.runs)
    exit_after_batch(digest, passed)
