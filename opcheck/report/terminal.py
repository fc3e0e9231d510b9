"""The report for a terminal, a log or an exception's message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from rich.console import Console
from rich.text import Text

from opcheck.case import Call, Dense, Sparse
from opcheck.domain import is_scalar
from opcheck.model.findings import Finding, Run, Runs
from opcheck.model.outcome import Mismatch
from opcheck.model.spec import Spec
from opcheck.report.text import STALE, commands, headline, sharpness_text, verdict
from opcheck.support.tensors import widen
from opcheck.support.text import printable

Line = tuple[str, str]  # text and style
SHOWN_VALUES = 16


def show(report: Runs, console: Console) -> None:
    print_lines(_lines(report), console)


def print_lines(lines: Iterable[Line], console: Console) -> None:
    for text, style in lines:
        encodable = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=style), soft_wrap=True)


def plain_text(report: Runs) -> str:
    return printable("\n".join(text for text, _ in _lines(report)))


def finding_text(finding: Finding) -> str:
    return printable("\n".join(text for text, _ in _finding(finding)))


def _lines(report: Runs) -> Iterator[Line]:
    for run in report.runs:
        yield from _summary(run)
        yield "", ""
    for limit in report.limits:
        yield f"Limit: {limit.message}", "yellow"
    if report.limits:
        yield "", ""
    for finding in report.findings:
        yield from _finding(finding)
        yield "", ""
    for finding in report.known:
        yield f"Known failure: [{finding.check}] {finding.op}: {finding.known}", "yellow"
        yield from _labelled("now", [headline(finding)] * (headline(finding) != finding.known))
    for entry in report.stale:
        yield f"Stale: {entry}", "yellow"
        yield f"  {STALE}.", ""
    yield verdict(report), "bold green" if report.ok else "bold red"


def _labelled(label: str, lines: list[str]) -> Iterator[Line]:
    for index, line in enumerate(lines):
        yield f"  {label if not index else '':<9} {line}", ""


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
    yield from _labelled("domain", run.domain)
    yield from _labelled("notes", run.notes)


def _finding(finding: Finding) -> Iterator[Line]:
    first, *rest = finding.message.split("\n")
    yield f"[{finding.check}] {first}", "bold red"
    yield from ((f"  {line}", "") for line in rest)
    yield from _labelled("scope", [finding.scope] if finding.scope else [])
    *earlier, last = map(finding.spec.settled, finding.minimal.calls)
    for call in earlier[-4:]:
        yield from _labelled("earlier", _call_lines(call))
    yield from _labelled("call", [*_call_lines(last), *_constants(finding.spec)])
    if isinstance(evidence := finding.failure.evidence, Mismatch):
        for label, values in (("got", evidence.got), ("expected", evidence.expected)):
            yield from _labelled(label, list(filter(None, [_shown_values(values.tensor())])))
    for label, command in commands(finding).items():
        yield from _labelled(label, [command])


def _shown_values(values: torch.Tensor) -> str:
    def shown(item: object) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(shown, item))}]"
        return f"{item:.6g}" if isinstance(item, float | complex) else str(item)

    return shown(widen(values).tolist()) if 0 < values.numel() <= SHOWN_VALUES else ""


def _call_lines(call: Call) -> list[str]:
    lines = []
    for name, description in call.describe().items():
        value = call.inputs[name]
        shown = _shown_values(value.tensor()) if isinstance(value, Dense | Sparse) else ""
        if shown and isinstance(value, Sparse):
            shown += f" at {list(value.entries)}"
        lines.append(f"{name}: {description} = {shown}" if shown else f"{name}: {description}")
    return lines


def _constants(spec: Spec) -> list[str]:
    """A case holds only the arguments that vary, but the reader needs the whole call."""
    given = {**spec.args, **spec.kwargs}
    return [f"{name}: {value!r}" for name, value in given.items() if value is not None and is_scalar(value)]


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
