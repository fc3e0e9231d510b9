"""An audit on the terminal: each finding in full, and then one table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rich.console import Console

from opcheck.model.scope import Scope
from opcheck.report.digest import Digest
from opcheck.report.terminal import print_lines
from opcheck.report.text import STALE, audit_headings, audit_row
from opcheck.support.text import counted

LONGEST_FINDING = 110  # characters in the table


def show(digest: Digest, resumed: int, console: Console) -> None:
    print_lines(lines_of(digest, resumed), console)


def lines_of(digest: Digest, resumed: int) -> Iterator[tuple[str, str]]:
    yield from ((f"{finding.text}\n", "") for finding in digest.findings)
    yield from ((f"Limit: {limit.message}", "yellow") for limit in digest.limits)
    yield from ((f"Assumption: {each.message}", "yellow") for each in digest.assumptions)
    yield from ((f"Note: {run.op}: {note}", "dim") for run in digest.runs for note in run.notes)
    yield from ((f"Known failure: [{each.check}] {each.op}: {each.known}", "yellow") for each in digest.known)
    yield from ((f"Stale: {entry}\n  {STALE}.", "yellow") for entry in digest.stale)
    yield "", ""
    rows = [audit_headings(digest.runs), *map(audit_row, digest.runs)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    styles = ["bold", *("" if run.ok else "red" for run in digest.runs)]
    for (*cells, nearest), style, run in zip(rows, styles, [None, *digest.runs]):
        # A finding stands above in full. The reason why a solution was not checked stands only here.
        if run and run.findings and len(nearest) > LONGEST_FINDING:
            nearest = f"{nearest[: LONGEST_FINDING - 3]}..."
        yield "  ".join([*map(str.ljust, cells, widths), nearest]).rstrip(), style
    yield "", ""
    if resumed:
        yield f"{counted(resumed, 'row')} resumed from an interrupted run.", ""
    yield _verdict(digest), "bold green" if digest.ok else "bold red"


def _verdict(digest: Digest) -> str:
    runs = digest.runs
    nearest = Counter(next((each.scope for each in run.findings if not each.known), "") for run in runs)
    counts = [f"{sum(run.ok for run in runs)} of {counted(len(runs), 'solution')} passed"]
    counts += [f"{nearest[scope]} failed in the scope {scope}" for scope in Scope if nearest[scope]]
    if unchecked := sum(bool(run.unchecked) and not run.cut_short for run in runs):
        counts.append(f"{unchecked} not checked")
    if left := sum(run.interrupted or run.cut_short for run in runs):
        why = "Interrupted" if any(run.interrupted for run in runs) else "Out of time"
        return f"{why}: {', '.join(counts)}. Run the same command for the other {left}."
    return f"{'FAILED' if digest.findings else 'PASSED' if digest.ok else 'NOT CHECKED'}: {', '.join(counts)}"
