"""Running saved cases again."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from opcheck.case import store
from opcheck.checks import CHECKS
from opcheck.engine.execute import Executor
from opcheck.engine.settings import Settings, present_device
from opcheck.errors import UsageError, require_known
from opcheck.isolation.choice import start_worker
from opcheck.isolation.worker import Subject
from opcheck.outcome import Failed, Skipped
from opcheck.report import Finding, Run, Tally
from opcheck.targets import load_address


def case_files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"there is no saved case in {path}")
    return files


def replay(path: Path, settings: Settings, device: str | None = None) -> Run:
    """Run one saved case in a fresh process, on the device that it was saved on unless another is given."""
    saved = store.load(path)
    case = saved.case
    try:
        require_known("check", case.check, CHECKS)
        spec = replace(load_address(saved.spec, near=path), name=saved.op)
        if misfit := spec.misfit(case):
            raise UsageError(f"the case does not fit its spec: {misfit}")
        device = present_device(device or saved.device)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    worker, note = start_worker(Subject(spec, device), settings.isolation)
    with contextlib.closing(worker):
        outcome = Executor(spec, worker, settings.timeout).run(case)
    run = Run(spec, device, settings.seed, {case.check: Tally()}, notes=[note] if note else [])
    run.tallies[case.check].add(outcome)
    run.coverage.add(case.call)
    if isinstance(outcome, Failed):
        script = path.with_suffix(".py").absolute()
        run.findings.append(
            Finding(spec, device, case, outcome, case=path.absolute(), script=script if script.exists() else None)
        )
    elif isinstance(outcome, Skipped):
        run.unchecked = outcome.reason + (f": {outcome.raised.text}" if outcome.raised else "")
    return run
