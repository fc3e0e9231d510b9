"""The report for programs."""

from __future__ import annotations

import json
from typing import Any

from opcheck.report.digest import Digest, TallyDigest

VERSION = 1
_RUN = (
    "op",
    "device",
    "seed",
    "torch",
    "layouts",
    "dtypes",
    "sizes",
    "sharpness",
    "paths",
    "notes",
    "left_out",
    "unchecked",
    "interrupted",
    "cut_short",
)
_FINDING = (
    "op",
    "check",
    "kind",
    "device",
    "message",
    "conditions",
    "call",
    "case",
    "script",
    "scope",
    "cause",
    "module",
)


def json_text(digest: Digest) -> str:
    tallies: dict[tuple[str, str], TallyDigest] = {}
    for run in digest.runs:
        for check, tally in run.tallies.items():
            tallies[run.op, check] = tallies.get((run.op, check), TallyDigest()) + tally
    document = {
        "version": VERSION,
        "ok": digest.ok,
        "checks": [
            {"op": op, "check": check} | _fields(tally, ("passed", "failed", "skipped", "skips"))
            for (op, check), tally in tallies.items()
        ],
        "findings": [_fields(finding, _FINDING) for finding in digest.findings],
        "limits": [_fields(limit, ("op", "message")) for limit in digest.limits],
        "assumptions": [_fields(assumption, ("op", "message")) for assumption in digest.assumptions],
        "known": [_fields(finding, _FINDING) | {"reason": finding.known} for finding in digest.known],
        "stale": digest.stale,
        "runs": [_fields(run, _RUN) | run.extras for run in digest.runs],
    }
    return json.dumps(document, indent=2) + "\n"


def _fields(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}
