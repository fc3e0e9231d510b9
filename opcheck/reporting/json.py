"""The report for programs."""

from __future__ import annotations

import json
from typing import Any

from opcheck.report import Finding, Report

VERSION = 1


def json_text(report: Report) -> str:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for run in report.runs:
        for check, tally in run.tallies.items():
            blank = {"op": run.op, "check": check, "passed": 0, "failed": 0, "skipped": 0, "skips": {}}
            row = rows.setdefault((run.op, check), blank)
            for count in ("passed", "failed", "skipped"):
                row[count] += getattr(tally, count)
            row["skips"] = dict(tally.skips + type(tally.skips)(row["skips"]))
    runs = [
        {
            "op": run.op,
            "device": run.device,
            "seed": run.seed,
            "layouts": run.coverage.layouts,
            "dtypes": run.coverage.dtypes,
            "sizes": {name: sorted(seen) for name, seen in run.coverage.sizes.items()},
            "notes": run.notes,
            "unchecked": run.unchecked,
            "interrupted": run.interrupted,
        }
        for run in report.runs
    ]
    findings = [_finding(finding) for finding in report.findings]
    document = {"version": VERSION, "ok": report.ok, "checks": list(rows.values()), "findings": findings, "runs": runs}
    return json.dumps(document, indent=2) + "\n"


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "op": finding.op,
        "check": finding.check,
        "kind": finding.kind,
        "device": finding.device,
        "message": finding.message,
        "conditions": finding.conditions,
        "call": finding.minimal.call.describe(),
        "case": finding.case and str(finding.case),
        "script": finding.script and str(finding.script),
    }
