"""The report for a terminal, a log or an exception's message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from opcheck.model.findings import Run, Runs
from opcheck.report.text import STALE, headline, sharpness_text, verdict, verdict_table
from opcheck.support.text import labelled, printable

MOST_SUMMARIES = 30  # with more ops, each gets one line
Line = tuple[str, str]  # text and style


def show(report: Runs, console: Console) -> None:
    print_lines(_lines(report), console)


def print_lines(lines: Iterable[Line], console: Console) -> None:
    for text, style in lines:
        encodable = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=style), soft_wrap=True)


def plain_text(report: Runs) -> str:
    return printable("\n".join(text for text, _ in _lines(report)))


def _lines(report: Runs) -> Iterator[Line]:
    is_a_library = len({run.op for run in report.runs}) > MOST_SUMMARIES or bool(report.uncalled)
    for run in report.runs if not is_a_library else ():
        yield from _summary(run)
        yield "", ""
    for limit in report.limits:
        yield f"Limit: {limit.message}", "yellow"
    for assumption in report.assumptions:
        yield f"Assumption: {assumption.message}", "yellow"
    if report.limits or report.assumptions:
        yield "", ""
    for finding in report.findings:
        first, _, rest = str(finding).partition("\n")
        yield from ((first, "bold red"), (rest, ""))
        yield "", ""
    for finding in report.known:
        yield f"Known failure: [{finding.check}] {finding.op}: {finding.known}", "yellow"
        yield from _labelled("now", [headline(finding)] * (headline(finding) != finding.known))
    for entry in report.stale:
        yield f"Stale: {entry}", "yellow"
        yield f"  {STALE}.", ""
    if is_a_library:
        yield from ((line, "") for line in verdict_table(report.runs))
        yield from ((f"Never called: {', '.join(report.uncalled)}", "yellow"),) * bool(report.uncalled)
    yield verdict(report), "bold green" if report.ok else "bold red"


def _labelled(label: str, lines: list[str]) -> Iterator[Line]:
    return ((line, "") for line in labelled(label, lines))


def _summary(run: Run) -> Iterator[Line]:
    yield f"{run.op} on {run.device}, seed {run.seed}", "bold"
    width = max([9, *map(len, run.tallies)])
    yield f"  {'check':<{width}} {'passed':>6} {'failed':>7} {'skipped':>8}", "dim"
    for check, tally in run.tallies.items():
        reasons = "; ".join(
            f"{reason} ({count})" if len(tally.skips) > 1 else reason for reason, count in tally.skips.most_common()
        )
        row = f"  {check:<{width}} {tally.passed:>6} {tally.failed:>7} {tally.skipped:>8}  {reasons}".rstrip()
        yield row, "red" if tally.failed else "" if tally.passed else "dim"
    for label, text in _reached(run).items():
        yield from _labelled(label, [text])
    yield from _labelled("paths", run.coverage.describe_paths())
    yield from _labelled("domain", run.domain)
    yield from _labelled("notes", run.notes)
    yield from _labelled("left out", ["; ".join(run.left_out)] * bool(run.left_out))


def _reached(run: Run) -> dict[str, str]:
    coverage = run.coverage
    sizes = (
        f"{name} {min(seen)}..{max(seen)}" if len(seen) > 1 else f"{name} {min(seen)}"
        for name, seen in coverage.sizes.items()
    )
    found = {
        "layouts": ", ".join(f"{name} {count}" for name, count in coverage.layouts.most_common()),
        "dtypes": ", ".join(f"{name} {count}" for name, count in coverage.dtypes.most_common()),
        "sizes": ", ".join(sizes),
        "sharpness": sharpness_text(run.sharpness),
    }
    return {label: text for label, text in found.items() if text}
