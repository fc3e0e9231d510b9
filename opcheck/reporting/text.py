"""Wording that every kind of report shares."""

from __future__ import annotations

import shlex
from pathlib import Path

import torch

from opcheck.case import Call, Dense, Sparse
from opcheck.report import Finding, Report, Run
from opcheck.tensors import widen

SHOWN_VALUES = 16


def printable(text: str) -> str:
    """Control characters as escapes, so that a user's text cannot steer a terminal or end a comment."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shown_path(path: Path) -> str:
    """Ready to paste into a shell."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def shown_values(values: torch.Tensor) -> str:
    def shown(item: object) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(shown, item))}]"
        return f"{item:.6g}" if isinstance(item, float | complex) else str(item)

    return shown(widen(values).tolist()) if 0 < values.numel() <= SHOWN_VALUES else ""


def call_lines(call: Call) -> list[str]:
    lines = []
    for name, description in call.describe().items():
        value = call.inputs[name]
        shown = shown_values(value.tensor()) if isinstance(value, Dense | Sparse) else ""
        if shown and isinstance(value, Sparse):
            shown += f" at {list(value.entries)}"
        lines.append(f"{name}: {description} = {shown}" if shown else f"{name}: {description}")
    return lines


def commands(finding: Finding) -> dict[str, str]:
    """How to see the failure again."""
    found = {"replay": ("python -m opcheck replay", finding.case), "script": ("python", finding.script)}
    return {label: f"{command} {shown_path(path)}" for label, (command, path) in found.items() if path}


def reached(run: Run) -> dict[str, str]:
    coverage = run.coverage
    sizes = (
        f"{name} {min(seen)}..{max(seen)}" if len(seen) > 1 else f"{name} {min(seen)}"
        for name, seen in coverage.sizes.items()
    )
    found = {
        "layouts": ", ".join(f"{name} {count}" for name, count in coverage.layouts.most_common()),
        "dtypes": ", ".join(f"{name} {count}" for name, count in coverage.dtypes.most_common()),
        "sizes": ", ".join(sizes),
    }
    return {label: text for label, text in found.items() if text}


def verdict(report: Report) -> str:
    interrupted = "Interrupted: " if any(run.interrupted for run in report.runs) else ""
    passed = counted(sum(tally.passed for run in report.runs for tally in run.tallies.values()), "case")
    if report.findings:
        return f"{interrupted or 'FAILED: '}{counted(len(report.findings), 'finding')}; {passed} passed"
    if report.ok or interrupted:
        return f"{interrupted or 'PASSED: '}no findings in {passed}"
    return "NOT CHECKED: " + "; ".join(
        f"{run.op}: {run.unchecked or 'nothing ran'}" for run in report.runs if not run.ok
    )
