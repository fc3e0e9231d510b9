"""One entry's run: a long-lived worker scans its calls, and the engine investigates the first failure of each check."""

from __future__ import annotations

import contextlib
import hashlib
import re
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import Case
from opcheck.case.store import Address
from opcheck.engine import Settings
from opcheck.engine.archive import Archive
from opcheck.engine.execute import COMPILE_SECONDS, Executor
from opcheck.engine.investigate import UNCONFIRMED, Investigator
from opcheck.errors import UsageError
from opcheck.files import write_atomically
from opcheck.isolation.choice import start_worker
from opcheck.isolation.worker import Died, Subject
from opcheck.outcome import Failed, Outcome, Skipped
from opcheck.report import Finding, Run, Tally
from opcheck.source.spec_file import spec_from_source
from opcheck.spec import Spec
from opcheck.sweep import scan
from opcheck.sweep.causes import LABEL
from opcheck.targets import load_address

CHECKS = ("layout", "fake", "compile")
MAX_UNCONFIRMED = 3  # failures of one check that a fresh process does not repeat, before the check is given up
IMPORT_SECONDS = 300.0  # a new worker has the database to load, and samples to make


def checks_of(settings: Settings) -> list[str]:
    return [check for check in CHECKS if check in settings.checks and (settings.compile or check != "compile")]


def blank_run(entry: str, settings: Settings) -> Run:
    tallies = {check: Tally() for check in checks_of(settings)}
    return Run(
        Spec(torch.clone, name=entry), settings.device, settings.seed, tallies
    )  # its samples have the real specs


class Sweeper:
    def __init__(self, settings: Settings, max_calls: int | None) -> None:
        self.settings, self.max_calls = settings, max_calls
        self.worker, self.note = start_worker(Subject(Spec(torch.clone), settings.device), settings.isolation)

    def ask(self, question: Any, *args: Any) -> list[Any]:
        return list(self.worker.stream(question, *args, timeout=IMPORT_SECONDS))

    def entries(self) -> list[str] | UsageError:
        return self.ask(scan.entries)[0]

    def run(self, entry: str) -> Run:
        settings = self.settings
        run = blank_run(entry, settings)
        run.notes += filter(None, [self.note])
        request = scan.Request(entry, settings.seed, self.max_calls, (settings.max_graphs or 2) * settings.compile)
        if isinstance(planned := self._plan(request), str):
            run.unchecked = planned
            return run
        steps, run.coverage = planned
        self._search(run, request, steps)
        if not run.findings and any(tally.skips[UNCONFIRMED.reason] for tally in run.tallies.values()):
            run.unchecked = "some cases failed, but none could be confirmed"
        elif not run.findings and not any(tally.passed for tally in run.tallies.values()):
            run.unchecked = "; ".join(dict.fromkeys(reason for t in run.tallies.values() for reason in t.skips))
        return run

    def _plan(self, request: scan.Request, retry: bool = True) -> Any:
        try:
            [planned] = self.ask(scan.plan, request)
        except Died as death:
            planned = f"making its samples {death}"
        # An earlier entry may have damaged the worker, or its GPU context.
        if retry and isinstance(planned, str) and not planned.startswith(scan.NO_SAMPLES):
            self.worker.close()
            return self._plan(request, retry=False)
        return planned

    def _search(self, run: Run, request: scan.Request, steps: list[tuple[str, ...]]) -> None:
        wanted, start = list(run.tallies), 0
        while wanted and (failures := self._scan(run, request, steps, start, wanted)):
            for position, check, failed in failures:
                tally, start = run.tallies[check], position + 1
                tally.add(self._investigate(run, request, position, check, failed))
                if tally.failed or tally.skips[UNCONFIRMED.reason] >= MAX_UNCONFIRMED:
                    wanted.remove(check)
                if failed.fatal and tally.failed:  # every other check would meet it too, at the cost of a process
                    return

    def _scan(
        self, run: Run, request: scan.Request, steps: list[tuple[str, ...]], start: int, wanted: list[str]
    ) -> list[tuple[int, str, Failed]]:
        """Count outcomes up to the next step that fails, and return its failures."""
        failures, last = [], (start - 1, CHECKS[-1])
        timeout = COMPILE_SECONDS if request.graphs else self.settings.timeout
        if start:
            self.ask(scan.plan, request)  # a new worker takes longer over this than any step may
        try:
            for position, check, outcome in self.worker.stream(scan.scan, request, start, wanted, timeout=timeout):
                last = position, check
                if isinstance(outcome, Failed):
                    failures.append((position, check, outcome))
                else:
                    run.tallies[check].add(outcome)
        except Died as death:
            ahead = ((at, check) for at in range(start, len(steps)) for check in steps[at] if check in wanted)
            culprit = next(
                ((at, c) for at, c in ahead if (at, CHECKS.index(c)) > (last[0], CHECKS.index(last[1]))), None
            )
            failures += [(*culprit, Failed(death.kind, str(death)))] if culprit else []
        if any(failed.fatal for *_, failed in failures):
            self.worker.close()  # after a device error, every later call would look guilty
        return failures

    def _investigate(self, run: Run, request: scan.Request, position: int, check: str, failed: Failed) -> Outcome:
        settings = self.settings
        try:
            source, call, cause = self.ask(scan.export, request, position, check, failed)
        except Died:
            return UNCONFIRMED
        spec = self._saved_spec(request.entry, source)

        def keep(finding: Finding) -> None:
            finding.advice = LABEL + cause  # the engine's advice is for those who can declare a limit
            run.findings.append(finding)
            run.notes += Archive(settings.folder, spec, settings.device).save(finding)

        worker, _ = start_worker(Subject(spec, settings.device), settings.isolation)
        with contextlib.closing(worker):
            investigator = Investigator(Executor(spec, worker, settings.timeout), settings.device, [check], keep)
            outcome = investigator.investigate(Case(check, (call,)), failed)[1]
        return UNCONFIRMED if isinstance(outcome, Skipped) else outcome

    def _saved_spec(self, entry: str, source: str) -> Spec:
        """From a file, where workers, replays and repro scripts find the text of an op that is a lambda."""
        digest = hashlib.sha256(source.encode()).hexdigest()[:8]
        path = self.settings.folder / f"{re.sub(r'[^A-Za-z0-9_]+', '_', entry).strip('_')}-{digest}-spec.py"
        try:
            write_atomically(path, source)
        except OSError:  # saving the finding will say so
            return spec_from_source(source)
        return replace(load_address(Address("spec", file=str(path), project_file=path.name)), name=entry)
