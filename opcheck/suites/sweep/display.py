"""A sweep on the terminal: totals in place of hundreds of tables, and findings by cause."""

from __future__ import annotations

import contextlib
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from opcheck.model.kinds import Gap
from opcheck.report.digest import Digest, FindingDigest, RunDigest, TallyDigest
from opcheck.report.terminal import print_lines
from opcheck.report.text import STALE
from opcheck.support.text import counted


@contextlib.contextmanager
def showing_progress(console: Console, title: str) -> Iterator[Callable[[Sequence[RunDigest], int], None]]:
    def label(runs: Sequence[RunDigest]) -> str:
        return f"{title} ({counted(sum(len(run.findings) for run in runs), 'finding')})"

    if not console.is_terminal:

        def log(runs: Sequence[RunDigest], total: int) -> None:
            if runs and (len(runs) % max(total // 40, 1) == 0 or len(runs) == total):
                console.out(f"{label(runs)} {len(runs)}/{total} {runs[-1].op}", highlight=False)

        yield log
        return
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(f"{title} (starting)", total=None)
        yield lambda runs, total: bar.update(task, description=label(runs), completed=len(runs), total=total)


def by_cause(findings: Sequence[FindingDigest]) -> dict[str, list[FindingDigest]]:
    """The widest cause first."""
    groups: dict[str, list[FindingDigest]] = {}
    for finding in findings:
        groups.setdefault(finding.likely_cause, []).append(finding)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def show(digest: Digest, resumed: int, console: Console) -> None:
    print_lines(_lines(digest, resumed), console)


def _lines(digest: Digest, resumed: int) -> Iterator[tuple[str, str]]:
    first, finished = digest.runs[0], [run for run in digest.runs if not (run.interrupted or run.cut_short)]
    earlier = f", {resumed} of them resumed from an interrupted run" if resumed else ""
    yield (
        f"aten of torch {first.torch} on {first.device}, seed {first.seed}: {_entries(len(finished))}{earlier}",
        "bold",
    )
    yield f"  {'check':<9} {'passed':>7} {'failed':>7} {'skipped':>8}", "dim"
    for check in first.tallies:
        total = sum((run.tallies[check] for run in digest.runs), TallyDigest())
        yield f"  {check:<9} {total.passed:>7} {total.failed:>7} {total.skipped:>8}", "red" if total.failed else ""
        for reason, count in Counter(total.skips).most_common():
            yield f"  {count:>34}  {reason}", "dim"
    yield from ((f"  {note}", "") for note in dict.fromkeys(note for run in finished for note in run.notes))
    unchecked = [run for run in finished if run.unchecked and run.gap is not Gap.NOT_REACHED]
    yield from ((f"  not checked: {run.op}: {run.unchecked}", "yellow") for run in unchecked)
    if reached := sorted({kernel for run in finished for kernel in run.extras.get("reached", ())}):
        reaching = _entries(sum("reached" in run.extras for run in finished))
        yield f"\n{reaching} reached {counted(len(reached), 'op')} of the back end:", "bold"
        yield _listed(reached), ""
    if passed_by := [run.op for run in finished if run.gap is Gap.NOT_REACHED]:
        yield f"\n{_entries(len(passed_by))} did not reach the back end:", "bold"
        yield _listed(passed_by), "dim"
    yield from ((f"Limit: {limit.message}", "yellow") for limit in digest.limits)
    groups = by_cause(digest.findings)
    for cause, findings in groups.items():
        entries = dict.fromkeys(finding.op for finding in findings)
        yield f"\n{cause}: {_entries(len(entries))}", "bold red"
        yield _listed([*entries]), ""
        yield textwrap.indent(findings[0].text, "  "), ""
    yield "", ""
    yield from ((f"Known failure: [{f.check}] {f.op}: {f.known}", "yellow") for f in digest.known)
    yield from ((f"Stale: {entry}\n  {STALE}.", "yellow") for entry in digest.stale)
    yield _verdict(digest, len(groups)), "bold green" if digest.ok else "bold red"


def _listed(names: Sequence[str]) -> str:
    return textwrap.fill(", ".join(names), 118, initial_indent="  ", subsequent_indent="  ")


def _verdict(digest: Digest, causes: int) -> str:
    faulty, sound = len({finding.op for finding in digest.findings}), sum(run.ok for run in digest.runs)
    counts = f"{_entries(sound)} passed"
    if unchecked := sum(bool(run.unchecked) and not run.cut_short for run in digest.runs):
        counts += f", {unchecked} not checked"
    if faulty:
        counts = f"{_entries(faulty)} faulty, from {counted(causes, 'cause')}; {counts}"
    if left := sum(run.interrupted for run in digest.runs):
        return f"Interrupted: {counts}. Run the same command for the other {left}."
    if left := sum(run.cut_short for run in digest.runs):
        return f"Out of time: {counts}. Run the same command for the other {left}."
    return f"{'FAILED' if faulty else 'PASSED' if sound else 'NOT CHECKED'}: {counts}"


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
