"""The report for a terminal, a log or an exception's message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from opcheck.model.findings import Run, Runs
from opcheck.model.kinds import SkipKind
from opcheck.report.text import MOST_LEFT_OUT, STALE, headline, limit_lines, sharpness_text, verdict, verdict_table
from opcheck.support.text import counted, labelled, printable

Line = tuple[str, str]  # text and style

MOST_PATHS = 4


def show(report: Runs, console: Console, verbose: bool) -> None:
    print_lines(_lines(report, verbose), console)


def print_lines(lines: Iterable[Line], console: Console) -> None:
    for text, style in lines:
        encodable = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=style), soft_wrap=True)


def plain_text(report: Runs, verbose: bool) -> str:
    return printable("\n".join(text for text, _ in _lines(report, verbose)))


def _lines(report: Runs, verbose: bool) -> Iterator[Line]:
    """Paragraphs, the most important first. The last line has the verdict again, for the end of a log."""
    is_one_op = len({(run.op, run.device) for run in report.runs}) == 1 and not report.uncalled
    paragraphs = [
        _heading(report) if is_one_op else _table(report),
        *(_in_red(str(finding)) for finding in report.findings),
        _remarks(report),
        *(map(_tables, report.runs) if verbose else [_extent(report) if is_one_op else _caveats(report)]),
    ]
    for paragraph in map(list, paragraphs):
        yield from paragraph + [("", "")] * (bool(paragraph) and (verbose or bool(report.findings)))
    yield verdict(report), _style(report)


def _style(report: Runs) -> str:
    return "bold green" if report.ok else "bold red"


def _heading(report: Runs) -> Iterator[Line]:
    run = report.runs[0]
    says = counted(len(report.findings), "finding") if report.findings else "passes" if report.ok else "no verdict"
    if report.ok and report.assumptions:
        says += f", with {counted(len(report.assumptions), 'assumption')}"
    yield f"{run.op} on {run.device}, seed {run.seed}: {says}", _style(report)


def _table(report: Runs) -> Iterator[Line]:
    yield from ((line, "") for line in verdict_table(report.runs) if report.runs)
    if report.uncalled:
        yield f"Never called: {', '.join(report.uncalled)}", "yellow"


def _in_red(text: str) -> list[Line]:
    first, _, rest = text.partition("\n")
    return [(first, "bold red"), (rest, "")]


def _remarks(report: Runs) -> Iterator[Line]:
    for assumption in dict.fromkeys(report.assumptions):
        yield f"Assumption: {assumption.message}", "yellow"
    if report.assumptions:
        yield (
            "  If callers can pass such input, support it or raise an error. opcheck.check(strict=True) gives a repro.",
            "",
        )
    for line in limit_lines(report.limits):
        yield f"Limit: {line}", "yellow"
    if report.limits:
        yield (
            "  A limit is what the op does not support. It does not fail the run, but callers must avoid it.",
            "",
        )
    for finding in report.known:
        yield f"Known failure: [{finding.check}] {finding.op}: {finding.known}", "yellow"
        yield from _labelled("now", [headline(finding)] * (headline(finding) != finding.known))
    for entry in report.stale:
        yield f"Stale: {entry}", "yellow"
        yield f"  {STALE}.", ""


def _extent(report: Runs) -> Iterator[Line]:
    """How far the verdict on one op reaches."""
    runs = report.runs
    ran = dict.fromkeys(check for run in runs for check, tally in run.tallies.items() if tally.passed or tally.failed)
    left_out = [*dict.fromkeys(what for run in runs for what in run.left_out)]
    yield from _labelled("checked", [", ".join(ran)] * bool(ran))
    tallies = [each for run in runs for each in run.tallies.items() if not each[1].skips_of(SkipKind.NOT_APPLICABLE)]
    blocked = [name for name, tally in tallies if tally.skips_of(SkipKind.BLOCKED)]
    if blocked := [name for name in dict.fromkeys(blocked) if name not in ran]:
        yield from _labelled("not run", [f"{', '.join(blocked)}, until the findings are fixed"])
    yield from _labelled("sharpness", [*filter(None, [sharpness_text(runs[-1].sharpness)])] * report.ok)
    paths = report.coverage.describe_paths()
    if len(paths) > MOST_PATHS:
        paths = [*paths[: MOST_PATHS - 1], f"and {len(paths) - MOST_PATHS + 1} more, which the verbose report lists"]
    yield from _labelled("paths", paths)
    yield from _labelled("notes", [*dict.fromkeys(note for run in runs for note in run.notes)])
    yield from _labelled("left out", ["; ".join(left_out)] * (len(left_out) > MOST_LEFT_OUT))


def _caveats(report: Runs) -> Iterator[Line]:
    for run in report.runs:
        yield from ((f"Note: {run.op}: {note}", "") for note in run.notes)
        if run.left_out:
            yield f"Left out: {run.op}: {'; '.join(run.left_out)}", ""


def _labelled(label: str, lines: list[str]) -> Iterator[Line]:
    return ((line, "") for line in labelled(label, lines))


def _tables(run: Run) -> Iterator[Line]:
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
