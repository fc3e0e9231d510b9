"""What every command does before and after its work."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from rich.console import Console

from opcheck.errors import UsageError
from opcheck.files import require_writable, write_atomically

if TYPE_CHECKING:
    from opcheck.engine import Settings
    from opcheck.report import Report


def settings_from(**options: Any) -> Settings:
    """The engine's settings. Options are the fields of `Settings`, and `effort`; None means not given."""
    from opcheck.engine import Settings

    if (count := options.get("max_examples")) is not None and count < 1:
        raise UsageError(f"--max-examples must be at least 1, not {count}")
    return Settings(**{name: value for name, value in options.items() if value is not None and name != "effort"})


def report_files(*, write_known: bool = False, **paths: Path | None) -> dict[str, Path]:
    """The files to write afterwards, by kind: json, junit or html. One that cannot be written is refused now."""
    files = {kind: path for kind, path in paths.items() if path}
    for path in files.values():
        require_writable(path)
    return files


def finish(report: Report, files: dict[str, Path]) -> NoReturn:
    """Set known failures apart, show the report, write the files, and exit."""
    from opcheck.reporting.json import json_text
    from opcheck.reporting.terminal import show

    show(report, Console())
    for kind, path in files.items():
        write_atomically(path, {"json": json_text}[kind](report))
    raise typer.Exit(report.exit_status)
