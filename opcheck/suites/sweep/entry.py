"""One entry's run: a long-lived worker runs its calls, and the first failure of each check is investigated."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcheck.case import Case
from opcheck.case.store import Address
from opcheck.checks.registry import BUILT_IN
from opcheck.engine import Settings, verdict
from opcheck.engine.archive import Archive, file_prefix
from opcheck.engine.schedule import Scheduler
from opcheck.errors import UsageError
from opcheck.model.findings import Finding, Limit, Run, Tally
from opcheck.model.kinds import Gap, SkipKind
from opcheck.model.outcome import Failed, Outcome, Passed, Skipped
from opcheck.model.spec import Spec
from opcheck.source.spec_file import spec_from_source
from opcheck.source.targets import load_address
from opcheck.suites.sweep import scan
from opcheck.suites.sweep.samples import Target
from opcheck.suites.sweep.scan import SampleStep
from opcheck.support.files import write_atomically
from opcheck.triage.investigate import UNCONFIRMED, Investigator
from opcheck.workers.execute import Executor
from opcheck.workers.limits import Died
from opcheck.workers.pool import Finished, Pool
from opcheck.workers.subject import Host, Task

CHECKS = ("layout", "fake", "compile")
GRAPHS = 2  # for each entry, unless the settings say


def possible_checks(target: Target) -> tuple[str, ...]:
    return CHECKS if target.is_stock else ("dense", "layout") if target.against else ("layout",)


def checks_of(settings: Settings, target: Target) -> list[str]:
    names = [name for name in BUILT_IN if name in settings.checks and name in possible_checks(target)]
    return [name for name in names if settings.compile or name != "compile"]


def blank_run(entry: str, settings: Settings, target: Target) -> Run:
    """It has no spec, since each sample has its own."""
    tallies = {check: Tally() for check in checks_of(settings, target)}
    return Run(None, settings.device, settings.seed, tallies, name=entry)


@contextlib.contextmanager
def sweeper(settings: Settings, max_calls: int | None, target: Target) -> Iterator[Sweeper]:
    with settings.workers_holding(Host(settings.device)) as workers:
        yield Sweeper(settings, max_calls, target, Executor(workers, settings.limits))


class Sweeper:
    """Runs one entry after another, in the same worker."""

    def __init__(self, settings: Settings, max_calls: int | None, target: Target, executor: Executor) -> None:
        self.settings, self.max_calls, self.target, self.executor = settings, max_calls, target, executor

    def entries(self) -> list[str] | UsageError:
        try:
            return _ask(self.executor, functools.partial(scan.entries, self.target))
        except Died as death:
            return UsageError(f"loading the ops {death}")

    def run(self, entry: str) -> Run:
        settings = self.settings
        graphs = (settings.max_graphs or GRAPHS) if settings.compile else 0
        request = scan.Request(entry, settings.seed, self.max_calls, graphs, self.target)
        outline = self._outline(request)
        if outline.problem:  # an earlier entry may have damaged the worker, or its GPU context
            self.executor.worker.close()
            outline = self._outline(request)
        run = blank_run(entry, settings, self.target)
        run.extras |= {"reached": [*outline.reached]} if outline.reached else {}
        run.notes = [*outline.notes]
        if outline.checks and outline.coverage:
            run.coverage = outline.coverage
            plan = _EntryPlan(run, request, outline.checks, settings)
            Scheduler(plan, Pool(self.executor)).run()
            verdict.conclude(run, [BUILT_IN[check] for check in run.tallies], plan.evidence)
        elif outline.misses_the_back_end:
            run.gap, run.unchecked = Gap.NOT_REACHED, "none of its calls reaches the back end"
        else:
            run.gap, run.unchecked = Gap.NOTHING_RAN, outline.problem or f"it has no samples for {settings.device}"
        run.notes += self.executor.workers.notes
        return run

    def _outline(self, request: scan.Request) -> scan.Outline:
        try:
            return _ask(self.executor, functools.partial(scan.outline, request))
        except Died as death:
            return scan.Outline(problem=f"making its samples {death}")


def _ask(executor: Executor, task: Task) -> Any:
    [answer] = executor.worker.run(task, replace(executor.limits, seconds=scan.IMPORT_SECONDS))
    return answer


class _EntryPlan:
    """The `Plan` for one entry. A check stops at its first finding, since samples are much alike."""

    def __init__(self, run: Run, request: scan.Request, checks: Sequence[tuple[str, ...]], settings: Settings) -> None:
        self.run, self.request, self.checks, self.settings = run, request, checks, settings
        self.wanted = set(run.tallies)
        self.evidence = verdict.Evidence()

    def stages(self) -> Iterator[Iterator[SampleStep]]:
        yield (SampleStep(self.request, position, checks) for position, checks in enumerate(self.checks))

    def revised(self, step: SampleStep) -> SampleStep | None:
        checks = tuple(check for check in step.checks if check in self.wanted)
        return replace(step, checks=checks) if checks else None

    def record(self, finished: Finished[SampleStep], executor: Executor) -> None:
        step, outcomes = finished.step, finished.outcomes
        self.evidence.add(dict(zip(step.checks, outcomes)))
        for check, outcome in zip(step.checks, outcomes):
            if isinstance(outcome, Failed):
                outcome = self._investigate(step, check, outcome, executor)
            if isinstance(outcome, Skipped) and outcome.kind is SkipKind.REFUSED and outcome.raised:
                self.run.add_limit(Limit.of_refusal(self.run.op, check, outcome.raised))
            if isinstance(outcome, Passed):
                self.run.add_remarks(check, outcome)
            tally = self.run.tallies[check]
            tally.add(outcome)
            if tally.failed or tally.skips_of(SkipKind.UNCONFIRMED).total() > verdict.TOLERATED_UNCONFIRMED:
                self.wanted.discard(check)
            if isinstance(outcome, Failed) and outcome.fatal:  # every other check would meet it too
                self.wanted.clear()

    def _investigate(self, step: SampleStep, check: str, failed: Failed, executor: Executor) -> Outcome:
        settings = self.settings
        try:
            source, call, cause = _ask(executor, functools.partial(scan.export, step, check, failed))
        except Died:
            return UNCONFIRMED
        spec = self._saved_spec(source)

        def keep(finding: Finding) -> None:
            finding.likely_cause = cause
            finding.advice = ""  # it is for those who can declare a limit
            self.run.findings.append(finding)

        with settings.workers(spec, [BUILT_IN[check]]) as workers:
            executor = Executor(workers, settings.limits)
            archive = Archive(settings.folder, executor.subject, self.run.notes)
            investigator = Investigator(executor.subject, keep, archive.save)
            _, outcome = investigator.investigate(Case(check, (call,)), failed, executor)
        # Samples are small, so one that hits a limit only at its own size is no more than unconfirmed.
        return UNCONFIRMED if isinstance(outcome, Skipped) else outcome

    def _saved_spec(self, source: str) -> Spec:
        """From a file, where replays and repro scripts find the text of an op that is a lambda."""
        entry = self.request.entry
        digest = hashlib.sha256(source.encode()).hexdigest()[:8]
        path = self.settings.folder / f"{file_prefix(entry)}-{digest}-spec.py"
        try:
            write_atomically(path, source)
        except OSError:  # saving the finding will say so
            return spec_from_source(source)
        return replace(load_address(Address("spec", file=str(path), project_file=path.name)), name=entry)
