"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.console import Console

from opcheck.errors import UsageError
from opcheck.files import require_writable, write_atomically

if TYPE_CHECKING:
    from opcheck.report import Report

app = typer.Typer(
    help="Find the input that breaks a PyTorch operator. Exit status: 0 nothing found, 1 findings, 2 no verdict.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

TARGET = "A built-in spec's name, FILE.py, FILE.py::NAME, or a module."
Compile = Annotated[bool, typer.Option("--compile", help="Also run the op through Inductor.")]
Device = Annotated[str, typer.Option(help="Where the op runs, such as cpu or cuda.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same run.")]
MaxExamples = Annotated[int, typer.Option(help="Calls to draw for each spec.")]
Checks = Annotated[list[str] | None, typer.Option("--check", help="Run only this check. May be repeated.")]
Timeout = Annotated[float, typer.Option(help="Seconds after which one check of one call counts as hung.")]
Isolation = Annotated[str, typer.Option(help="How the op's process is made: auto, fork, template, or none to debug.")]
Folder = Annotated[Path | None, typer.Option(help="Where findings are saved. Default: $OPCHECK_DIR or .opcheck.")]
Json = Annotated[Path | None, typer.Option(help="Write the report as JSON.", metavar="FILE")]


@app.command()
def run(
    targets: Annotated[list[str], typer.Argument(help=TARGET, metavar="TARGET...")],
    compile: Compile = False,
    device: Device = "cpu",
    seed: Seed = 0,
    max_examples: MaxExamples = 300,
    check: Checks = None,
    timeout: Timeout = 20.0,
    isolation: Isolation = "auto",
    folder: Folder = None,
    json: Json = None,
) -> None:
    """Search specs for faults."""
    from opcheck.engine import Settings, run_spec
    from opcheck.report import Report
    from opcheck.reporting.progress import showing_progress
    from opcheck.targets import load

    if max_examples < 1:
        raise UsageError(f"--max-examples must be at least 1, not {max_examples}")
    given: dict[str, Any] = {name: value for name, value in (("checks", check), ("folder", folder)) if value}
    settings = Settings(
        compile=compile,
        device=device,
        seed=seed,
        max_examples=max_examples,
        timeout=timeout,
        isolation=isolation,
        **given,
    )
    files = _report_files(json=json)
    specs = {spec.address: spec for target in targets for spec in load(target)}
    report = Report()
    with showing_progress(Console(stderr=True)) as progress:
        for spec in specs.values():
            report.runs.append(run_spec(spec, settings, progress))
            if report.runs[-1].interrupted:
                break
    _finish(report, files)


@app.command("list")
def list_specs(target: Annotated[str | None, typer.Argument(help=TARGET)] = None) -> None:
    """Show the built-in specs, or those of a target."""
    from opcheck.reporting.text import printable
    from opcheck.targets import built_in, load

    for spec in [spec for name in ([target] if target else built_in()) for spec in load(name)]:
        typer.echo(printable(f"{spec.title:<28} ({', '.join([*spec.args, *spec.kwargs])})"))


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(help="A saved case, or a folder of them.")],
    device: Annotated[str | None, typer.Option(help="Default: the device that the case was saved on.")] = None,
    timeout: Timeout = 20.0,
    isolation: Isolation = "auto",
    json: Json = None,
) -> None:
    """Run saved cases again."""
    from opcheck.engine import Settings
    from opcheck.engine.replay import case_files, replay
    from opcheck.report import Report

    settings, files = Settings(timeout=timeout, isolation=isolation), _report_files(json=json)
    _finish(Report([replay(path, settings, device) for path in case_files(file)]), files)


def _report_files(**paths: Path | None) -> dict[str, Path]:
    files = {kind: path for kind, path in paths.items() if path}
    for path in files.values():
        require_writable(path)
    return files


def _finish(report: Report, files: dict[str, Path]) -> NoReturn:
    from opcheck.reporting.json import json_text
    from opcheck.reporting.terminal import show

    show(report, Console())
    writers = {"json": json_text}
    for kind, path in files.items():
        write_atomically(path, writers[kind](report))
    raise typer.Exit(report.exit_status)


def main() -> None:
    try:
        app(prog_name="opcheck")
    except UsageError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(2)
