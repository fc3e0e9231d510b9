"""The report for a terminal, a log or an exception's message."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from opcheck.outcome import Mismatch
from opcheck.report import Finding, Report, Run
from opcheck.reporting.text import call_lines, commands, printable, reached, shown_values, verdict

Line = tuple[str, str]  # text and style


def show(report: Report, console: Console) -> None:
    for text, style in _lines(report):
        console.print(Text(printable(text), style=style), soft_wrap=True)


def plain_text(report: Report) -> str:
    return printable("\n".join(text for text, _ in _lines(report)))


def finding_text(finding: Finding) -> str:
    return printable("\n".join(text for text, _ in _finding(finding)))


def _lines(report: Report) -> Iterator[Line]:
    for run in report.runs:
        yield from _summary(run)
        yield "", ""
    for finding in report.findings:
        yield from _finding(finding)
        yield "", ""
    yield verdict(report), "bold green" if report.ok else "bold red"


def _labelled(label: str, lines: list[str]) -> Iterator[Line]:
    for index, line in enumerate(lines):
        yield f"  {label if not index else '':<9} {line}", ""


def _summary(run: Run) -> Iterator[Line]:
    yield f"{run.op} on {run.device}, seed {run.seed}", "bold"
    yield f"  {'check':<9} {'passed':>6} {'failed':>7} {'skipped':>8}", "dim"
    for check, tally in run.tallies.items():
        reasons = "; ".join(
            f"{reason} ({count})" if len(tally.skips) > 1 else reason for reason, count in tally.skips.most_common()
        )
        row = f"  {check:<9} {tally.passed:>6} {tally.failed:>7} {tally.skipped:>8}  {reasons}".rstrip()
        yield row, "red" if tally.failed else "" if tally.passed else "dim"
    for label, text in reached(run).items():
        yield from _labelled(label, [text])
    yield from _labelled("domain", run.domain)
    yield from _labelled("notes", run.notes)


def _finding(finding: Finding) -> Iterator[Line]:
    first, *rest = finding.message.split("\n")
    yield f"[{finding.check}] {first}", "bold red"
    yield from ((f"  {line}", "") for line in rest)
    *earlier, last = finding.minimal.calls
    for call in earlier[-4:]:
        yield from _labelled("earlier", call_lines(call))
    yield from _labelled("call", call_lines(last))
    if isinstance(evidence := finding.failure.evidence, Mismatch):
        for label, values in (("got", evidence.got), ("expected", evidence.expected)):
            yield from _labelled(label, list(filter(None, [shown_values(values.tensor())])))
    for label, command in commands(finding).items():
        yield from _labelled(label, [command])
