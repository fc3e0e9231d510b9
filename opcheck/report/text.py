"""Wording that every kind of report shares. Importing this does not import torch."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from opcheck.support.text import counted, percent

if TYPE_CHECKING:
    from opcheck.model.findings import Finding, Limit, Run, Runs
    from opcheck.report.digest import Digest, FindingDigest, RunDigest

MOST_LEFT_OUT = 4  # that the last line names
STALE = "No finding matches this known failure; remove it if the fault is mended"


def headline(finding: Finding | FindingDigest) -> str:
    """A finding in one line, without its op and its check."""
    first = finding.message.removeprefix(f"{finding.op}: ").partition("\n")[0]
    return f"{first}, when {' and '.join(finding.conditions)}" if finding.conditions else first


def limit_lines(limits: Sequence[Limit]) -> list[str]:
    """An op's limits share a line if they are of one kind, such as layouts, or come from one statement."""
    groups: list[list[Limit]] = []
    for limit in {each.message: each for each in limits}.values():
        if group := next((each for each in groups if _are_alike(each[0], limit)), None):
            group.append(limit)
        else:
            groups.append([limit])
    return [first.with_others(others) for first, *others in groups]


def _are_alike(one: Limit, other: Limit) -> bool:
    """One that is silent must not hide in a line with loud ones."""
    if (one.op, bool(one.seen), bool(one.raised)) != (other.op, bool(other.seen), bool(other.raised)):
        return False
    return one.text == other.text or (one.family or one.check) == (other.family or other.check)


def audit_headings(runs: Sequence[RunDigest]) -> tuple[str, str, str, str]:
    benchmarks = {run.extras.get("benchmark") for run in runs} - {"", None}
    return "solution", str(*benchmarks) if len(benchmarks) == 1 else "benchmark", "opcheck", "nearest finding"


def audit_row(run: RunDigest) -> tuple[str, str, str, str]:
    """The solution, its benchmark's verdict, ours, and the nearest finding or why there is no verdict."""
    if nearest := next((finding for finding in run.findings if not finding.known), None):
        return (
            run.op,
            run.extras["benchmark_verdict"],
            f"fails: {nearest.scope}",
            f"[{nearest.check}] {headline(nearest)}",
        )
    if run.ok:
        return run.op, run.extras["benchmark_verdict"], "known failure" if run.findings else "passes", ""
    reason = "interrupted" if run.interrupted else run.unchecked or "nothing ran"
    return run.op, run.extras["benchmark_verdict"], "not checked", reason.partition("\n")[0]


def verdict_table(runs: Sequence[Run | RunDigest], unsearched: Mapping[str, str] | None = None) -> list[str]:
    """A line for each op. `unsearched` has the reason for each that has no run."""
    rows = [("op", "verdict"), *((run.op, _verdict_of(run)) for run in runs)]
    rows += [(op, f"not checked: {why.splitlines()[0]}") for op, why in (unsearched or {}).items()]
    width = max(len(op) for op, _ in rows)
    return [f"{op:<{width}}  {text}" for op, text in rows]


def _verdict_of(run: Run | RunDigest) -> str:
    if new := [finding for finding in run.findings if not finding.known]:
        more = f", and {len(new) - 1} more" * (len(new) > 1)
        return f"FAILS [{new[0].check}] {textwrap.shorten(headline(new[0]), 90, placeholder=' ...')}{more}"
    if not run.ok:
        return f"not checked: {(run.unchecked or 'nothing ran').splitlines()[0]}"
    remarks = [
        counted(len(some), noun) for some, noun in ((run.limits, "limit"), (run.assumptions, "assumption")) if some
    ]
    return ", ".join(["passes", *remarks])


def verdict(report: Runs | Digest) -> str:
    interrupted = "Interrupted: " if any(run.interrupted for run in report.runs) else ""
    passed = counted(sum(tally.passed for run in report.runs for tally in run.tallies.values()), "case")
    known = f"; {counted(len(report.known), 'known failure')}" if report.known else ""
    limits = f"; {counted(len(report.limits), 'limit')}" if report.limits else ""
    limits += f"; {counted(len(report.assumptions), 'assumption')}" if report.assumptions else ""
    limits += _left_out(report)
    if report.findings:
        return f"{interrupted or 'FAILED: '}{counted(len(report.findings), 'finding')}; {passed} passed{known}{limits}"
    if report.ok or interrupted:
        return f"{interrupted or 'PASSED: '}no {'new ' if known else ''}findings in {passed}{known}{limits}"
    reasons = dict.fromkeys(f"{run.op}: {run.unchecked or 'nothing ran'}" for run in report.runs if not run.ok)
    return f"NOT CHECKED: {'; '.join(reasons) or 'nothing ran'}"


def _left_out(report: Runs | Digest) -> str:
    """With several ops, each one's own summary says what that was."""
    if len(ops := {run.op for run in report.runs if run.left_out}) > 1:
        return f"; something was left out for {len(ops)} ops"
    parts = [*dict.fromkeys(what for run in report.runs for what in run.left_out)]
    shown = parts[:MOST_LEFT_OUT] + [f"{len(parts) - MOST_LEFT_OUT} more"] * (len(parts) > MOST_LEFT_OUT)
    return f"; left out: {', '.join(shown)}" if shown else ""


def sharpness_text(sharpness: Mapping[str, float]) -> str:
    shares = ", ".join(f"{percent(share)} in {dtype}" for dtype, share in sorted(sharpness.items()))
    return f"the smallest error that would be seen is about {shares}" if shares else ""
