"""From a run, which holds its op and its tensors, to its digest."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from opcheck.case import store
from opcheck.checks.attribution import subject_of
from opcheck.model.findings import Finding, Run
from opcheck.model.outcome import Mismatch
from opcheck.report import pictures
from opcheck.report.digest import FindingDigest, Remark, RunDigest, TallyDigest
from opcheck.report.text import limit_lines


def digest_of(run: Run, origin: str = "") -> RunDigest:
    findings = [_finding(finding) for finding in (*run.findings, *run.known)]
    for check, tally in run.tallies.items():
        # One cause gives one finding, under the check that says most about it. The others that saw it fail too.
        if tally.failed and all(finding.check != check for finding in findings):
            for finding in [each for each in findings if subject_of(each.check) == subject_of(check)] or findings:
                finding.seen_by.append(check)
    return RunDigest(
        op=run.op,
        device=run.device,
        seed=run.seed,
        torch=str(torch.__version__),
        origin=origin,
        tallies={check: TallyDigest(t.passed, t.failed, dict(t.skips)) for check, t in run.tallies.items()},
        findings=findings,
        limits=[Remark(limit.op, limit.message) for limit in run.limits],
        limit_lines=limit_lines(run.limits),
        assumptions=[Remark(each.op, each.message) for each in run.assumptions],
        layouts=dict(run.coverage.layouts.most_common()),
        dtypes=dict(run.coverage.dtypes.most_common()),
        sizes={name: sorted(seen) for name, seen in run.coverage.sizes.items()},
        sharpness=dict(run.sharpness),
        domain=list(run.domain),
        paths=run.coverage.describe_paths(),
        notes=list(run.notes),
        left_out=list(run.left_out),
        gap=run.gap,
        unchecked=run.unchecked,
        interrupted=run.interrupted,
        cut_short=run.cut_short,
        replayed=run.replayed,
        extras=dict(run.extras),
    )


def _finding(finding: Finding) -> FindingDigest:
    call, evidence, raised = finding.minimal.call, finding.failure.evidence, finding.failure.raised
    return FindingDigest(
        op=finding.op,
        check=finding.check,
        kind=finding.kind,
        device=finding.device,
        message=finding.message,
        conditions=list(finding.conditions),
        families=None if finding.families is None else sorted(finding.families),
        known=finding.known,
        seen_by=[finding.check],
        call=dict(finding.failure.call or call.describe()),
        text=str(finding),
        case=str(finding.case) if finding.case else None,
        script=str(finding.script) if finding.script else None,
        files=_files(finding),
        memory=[picture for name, tensor in call.tensors.items() for picture in pictures.memory(name, tensor)],
        difference=pictures.difference(evidence) if isinstance(evidence, Mismatch) else None,
        scope=finding.scope.value,
        cause=finding.cause,
        module=finding.module,
        likely_cause=finding.likely_cause,
        raised=raised.text if raised and not finding.failure.fatal else "",
    )


def _files(finding: Finding) -> dict[str, str]:
    beside = (store.spec_file(finding.case), store.check_file(finding.case)) if finding.case else ()
    files = {}
    for path in filter(None, (finding.case, finding.script, *beside)):
        with contextlib.suppress(OSError):
            files[str(path)] = Path(path).read_text(encoding="utf-8", errors="replace")
    return files
