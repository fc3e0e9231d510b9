"""Progress: a bar on a terminal, and a plain line now and then in a log. A finding is named as soon as it is known."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from opcheck.engine.search import Progress
from opcheck.model.findings import Run
from opcheck.report.text import headline
from opcheck.support.text import counted, printable

QUIET_SECONDS = 2.0  # a call from Python that ends sooner prints nothing
SECONDS_BETWEEN_FRAMES = 0.1


def _label(run: Run, stage: str) -> str:
    return printable(f"{run.op}: {stage}") + (f" ({counted(len(run.findings), 'finding')})" if run.findings else "")


@contextlib.contextmanager
def showing_progress(console: Console, quiet_seconds: float = 0) -> Iterator[Progress]:
    if not console.is_terminal:
        shown: set[tuple[str, int]] = set()

        def log(run: Run, stage: str, done: int, total: int) -> None:
            if (key := (_label(run, stage), done // 100)) not in shown:
                shown.add(key)
                console.out(f"{key[0]} {done}/{total}", highlight=False)

        yield log
        return

    # It draws without a thread of its own, since the workers may be forks of this process.
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Bar(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    task, named = bar.add_task("starting", total=None), set[int]()
    next_frame = time.monotonic() + quiet_seconds

    def draw(run: Run, stage: str, done: int, total: int) -> None:
        nonlocal next_frame
        if time.monotonic() < next_frame:
            return
        next_frame = time.monotonic() + SECONDS_BETWEEN_FRAMES
        bar.start()
        for finding in [each for each in run.findings if id(each) not in named]:
            named.add(id(finding))
            console.out(printable(f"Found: [{finding.check}] {finding.op}: {headline(finding)}"), highlight=False)
        bar.update(task, description=escape(_label(run, stage)), completed=done, total=total, refresh=True)

    try:
        yield draw
    finally:
        if bar.live.is_started:
            bar.stop()


def progress_on_a_terminal() -> contextlib.AbstractContextManager[Progress | None]:
    console = Console(stderr=True)
    return showing_progress(console, QUIET_SECONDS) if console.is_terminal else contextlib.nullcontext()
