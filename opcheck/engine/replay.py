"""Running saved cases again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from opcheck.case import Case, store
from opcheck.checks.base import Check, validate_options
from opcheck.checks.registry import all_checks, check_named
from opcheck.engine import verdict
from opcheck.engine.schedule import Scheduler
from opcheck.engine.settings import Settings
from opcheck.errors import UsageError
from opcheck.inputs.simplest import simplest_call
from opcheck.model.findings import Finding, Limit, Run, Tally
from opcheck.model.kinds import SkipKind
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.source.targets import import_file, load_address
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.triage.scopes import scope_of
from opcheck.workers.execute import Executor, step_of
from opcheck.workers.pool import Finished, Pool
from opcheck.workers.steps import Cases
from opcheck.workers.subject import Subject


def case_files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"there is no saved case in {path}")
    return files


def replay(path: Path, settings: Settings, device: str | None = None) -> Run:
    """Run one saved case in a fresh process, on the device that it was saved on unless another is given."""
    saved = store.load(path)
    try:
        spec = replace(load_address(saved.spec, near=path), name=saved.op)
        check = _check_of(saved.case, path)
        if misfit := spec.misfit(saved.case):
            raise UsageError(f"the case does not fit its spec: {misfit}")
        settings = replace(settings, device=device or saved.device, jobs=1, time_budget=None)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    workers = settings.workers(spec, [check])
    executor = Executor(workers, settings.limits)
    plan = _Replay(executor.subject, saved.case, path, settings.seed)
    try:
        with sigterm_as_interrupt(), workers:
            Scheduler(plan, Pool(executor)).run()
    except KeyboardInterrupt:
        plan.run.interrupted = True
    plan.run.notes += workers.notes
    return plan.run


def _check_of(case: Case, path: Path) -> Check:
    """A user's check is defined by the spec's own module, by an entry point, or by the file beside the case."""
    if case.check not in all_checks() and store.check_file(path).is_file():
        import_file(store.check_file(path))
    check = check_named(case.check)
    validate_options(check, case.options)
    return check


class _Replay:
    """The `Plan` of one step."""

    def __init__(self, subject: Subject, case: Case, path: Path, seed: int) -> None:
        self.subject, self.case, self.path = subject, case, path.absolute()
        self.run = Run(subject.spec, subject.device, seed, {case.check: Tally()}, replayed=True)

    def stages(self) -> Iterator[list[Cases]]:
        yield [step_of(self.subject, [self.case])]

    def revised(self, step: Cases) -> Cases:
        return step

    def record(self, finished: Finished[Cases], executor: Executor) -> None:
        run, case, [outcome] = self.run, self.case, finished.outcomes
        is_refused = isinstance(outcome, Skipped) and outcome.kind in (SkipKind.LIMIT, SkipKind.REFUSED)
        if is_refused and (obstacle := self._obstacle(executor)):
            outcome = obstacle
        run.tallies[case.check].add(outcome)
        run.coverage.add(case.call)
        if isinstance(outcome, Failed):
            script = self.path.with_suffix(".py")
            finding = Finding(
                self.subject.spec,
                run.device,
                case,
                outcome,
                case=self.path,
                scope=scope_of(self.subject.spec, self.subject.checks[0], case),
                rule=self.subject.checks[0].rule,
            )
            run.findings.append(replace(finding, script=script if script.exists() else None))
        if isinstance(outcome, Skipped) and outcome.kind is SkipKind.LIMIT:
            run.add_limit(Limit(run.op, case.check, outcome.reason))
            return
        if isinstance(outcome, Skipped) and outcome.kind is SkipKind.REFUSED and outcome.raised:
            run.add_limit(Limit.of_refusal(run.op, case.check, outcome.raised))
            return
        evidence = verdict.Evidence()
        evidence.add({case.check: outcome})
        verdict.conclude(run, self.subject.checks, evidence)

    def _obstacle(self, executor: Executor) -> Skipped | None:
        """A refusal mends a case only if the op still takes its usual call."""
        spec = self.subject.spec
        usual = executor.call_only(Case(self.case.check, (spec.example or simplest_call(spec),)))
        if (
            isinstance(usual, Passed)
            or not usual.raised
            or (isinstance(usual, Skipped) and usual.outside and spec.reference)
        ):
            return None
        return Skipped("the op does not take its usual call either", SkipKind.COULD_NOT_RUN, usual.raised)
