"""What every command does before and after its work."""

from __future__ import annotations

import contextlib
import importlib
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from rich.console import Console

from opcheck.errors import UsageError
from opcheck.project import known
from opcheck.project.config import Config
from opcheck.report.digest import Digest
from opcheck.report.formats import checked_paths, void_old_reports, write_reports
from opcheck.support.files import require_writable

if TYPE_CHECKING:
    from opcheck.engine import Settings
    from opcheck.report.report import Report
    from opcheck.suites.sweep.batch import Batch


@dataclass(frozen=True)
class Files:
    """What a command is to write when it ends."""

    reports: dict[str, Path]
    config: Config
    write_known: bool


@contextlib.contextmanager
def reporting_an_early_stop(**paths: Path | None) -> Iterator[dict[str, Path | None]]:
    """A command that ends before its first run leaves empty reports."""
    files = checked_paths(paths)
    void_old_reports(files)
    try:
        yield paths
    except KeyboardInterrupt:
        write_reports(Digest([]), files)
        raise


def load_torch() -> float:
    """Ctrl-C or SIGTERM waits for the import, in whose C++ parts it would be lost, or would abort the process.

    Returns the time at which it began, by `time.monotonic`.
    """
    started = time.monotonic()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        importlib.import_module("opcheck.engine")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return started


def settings_from(started: float, defaults: dict[str, Any] | None = None, **options: Any) -> Settings:
    """`[tool.opcheck]` with options on top. They are the fields of `Settings`, and `effort`; None means not given."""
    from opcheck.workers.limits import Deadline

    for name in ("max_examples", "jobs"):
        if (count := options.get(name)) is not None and count < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {count}")
    settings = Config.load(Path.cwd()).but(**options).settings(**defaults or {})
    if settings.time_budget is None:
        return settings
    # The user's clock started with the command, seconds before torch was imported.
    return replace(settings, deadline=Deadline(started + settings.time_budget))


def report_files(paths: dict[str, Path | None], write_known: bool = False) -> Files:
    """Paths are by format: json, junit or html. A file that could not be written after the run is refused now."""
    config = Config.load(Path.cwd())
    if write_known:
        require_writable(config.path)
    return Files(checked_paths(paths), config, write_known)


def run_batch(batch: Batch, title: str, show: Callable[[Digest, int, Console], None], files: Files) -> Digest:
    """Run a sweep or an audit, show it and write the files. `show` is also told how many entries were resumed."""
    from opcheck.suites.sweep.display import showing_progress

    require_writable(batch.settings.folder / "journal")
    with showing_progress(Console(stderr=True), title) as progress:
        runs = batch.run(progress)
    digest = Digest(runs, known.stale(files.config.known_failures, runs))
    show(digest, batch.resumed, Console())
    _write(digest, files)
    if batch.complete:
        batch.journal.remove()
    return digest


def exit_after_batch(digest: Digest, passed: bool) -> NoReturn:
    interrupted = any(run.interrupted for run in digest.runs)
    raise typer.Exit(1 if digest.findings else 130 if interrupted else 0 if passed else 2)


def _write(digest: Digest, files: Files) -> None:
    write_reports(digest, files.reports)
    if files.write_known:
        typer.echo(known.write(files.config.path, digest.findings))


def finish(report: Report, files: Files, verbose: bool) -> NoReturn:
    """Set known failures apart, show the report, write the files, and exit."""
    from opcheck.report.digesting import digest_of
    from opcheck.report.terminal import show

    entries = files.config.known_failures
    runs = [digest_of(known.set_apart(run, entries)) for run in report.runs]
    report.stale = known.stale(entries, runs)
    digest = Digest(runs, report.stale)
    show(report, Console(), verbose)
    _write(digest, files)
    raise typer.Exit(report.exit_status)
