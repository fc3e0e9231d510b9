"""The report for people: one page that loads nothing and runs no script."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import jinja2

from opcheck.report.digest import Digest, RunDigest, Status, TallyDigest
from opcheck.report.text import STALE, audit_headings, audit_row, headline, sharpness_text, verdict
from opcheck.support.text import printable


@dataclass
class Cell:
    """One check of one op on one device."""

    status: Status
    tally: TallyDigest
    finding: int | None  # the number of the finding to link to


def html_text(digest: Digest) -> str:
    findings = [*digest.findings, *digest.known]
    numbers = {id(finding): number for number, finding in enumerate(findings, 1)}
    checks = list(dict.fromkeys(check for run in digest.runs for check in run.tallies))
    ops = sorted(digest.by_op().items(), key=lambda op: all(run.ok for run in op[1]))  # the red ones first
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_spelt_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        digest=digest,
        verdict=verdict(digest),
        audited=[(run.ok, audit_row(run)) for run in digest.runs if "benchmark" in run.extras],
        audit_headings=audit_headings(digest.runs),
        checks=checks,
        rows={op: [_cell(runs, check, numbers) for check in checks] for op, runs in ops},
        findings=findings,
        headline=headline,
        sharpness_text=sharpness_text,
        stale=STALE,
        on_the_scale=_on_the_scale,
    )


def _on_the_scale(error: float) -> float:
    """In percent of the eight decades from 1e-7 up."""
    return round(100 * (math.log10(min(max(error, 1e-7), 10)) + 7) / 8, 1)


def _spelt_out(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _cell(runs: list[RunDigest], check: str, numbers: dict[int, int]) -> Cell | None:
    if not (ran := [run for run in runs if check in run.tallies]):
        return None
    status = min((run.outcome(check)[0] for run in ran), key=get_args(Status).index)
    seen = [numbers[id(finding)] for run in ran for finding in run.findings if check in finding.seen_by]
    return Cell(status, sum((run.tallies[check] for run in ran), TallyDigest()), min(seen, default=None))
