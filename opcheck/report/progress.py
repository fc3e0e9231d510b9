"""Progress: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from opcheck.model.findings import Run
from opcheck.support.text import counted, printable


@contextlib.contextmanager
def showing_progress(console: Console) -> Iterator[Callable[[Run, str, int, int], None]]:
    def label(run: Run, stage: str) -> str:
        return printable(f"{run.op}: {stage}") + (f" ({counted(len(run.findings), 'finding')})" if run.findings else "")

    if not console.is_terminal:
        shown: set[tuple[str, int]] = set()

        def log(run: Run, stage: str, done: int, total: int) -> None:
            if (key := (label(run, stage), done // 100)) not in shown:
                shown.add(key)
                console.out(f"{key[0]} {done}/{total}", highlight=False)

        yield log
        return
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda run, stage, done, total: bar.update(
            task, description=escape(label(run, stage)), completed=done, total=total
        )
