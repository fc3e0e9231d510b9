"""The report files that a run can write."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.report.digest import Digest
from opcheck.support.files import require_writable, write_atomically

FORMATS = {"json": "JSON", "junit": "JUnit XML", "html": "one HTML page"}  # each is a module beside this one


def checked_paths(paths: Mapping[str, Path | None]) -> dict[str, Path]:
    """The files that were asked for, by format. One that could not be written after the run is refused now."""
    files = {kind: path.absolute() for kind, path in paths.items() if path}
    for kind, path in files.items():
        require_writable(path)
        if twice := [other for other in files if other != kind and files[other].resolve() == path.resolve()]:
            raise UsageError(f"the {kind} and {twice[0]} reports cannot both be written to {path}")
    return files


def void_old_reports(files: Mapping[str, Path]) -> None:
    """However the run then ends, an earlier pass is not taken for its own."""
    write_reports(Digest([]), {kind: path for kind, path in files.items() if path.is_file()})


def write_reports(digest: Digest, files: Mapping[str, Path]) -> None:
    problems = []
    for kind, path in files.items():
        render = getattr(importlib.import_module(f"opcheck.report.{kind}"), f"{kind}_text")
        try:
            write_atomically(path, render(digest))
        except OSError as error:  # the other files may still fit
            problems.append(f"cannot write {path}: {error.strerror}")
    if problems:
        raise UsageError("; ".join(problems))
