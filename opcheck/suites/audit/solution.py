"""The audit of one solution. It goes outward from the problem, and ends at the first scope with a wrong result."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opcheck.case import Case
from opcheck.engine import Settings, verdict
from opcheck.engine.archive import Archive
from opcheck.engine.schedule import Scheduler
from opcheck.model.findings import Finding, Limit, Run, Tally
from opcheck.model.kinds import Fatal, Gap, SkipKind, SolutionFault, Wrong
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.model.scope import Scope
from opcheck.suites.audit import CHECKS, FALLBACK, PROBLEM, benchmark, facts, references
from opcheck.suites.audit.base import case_of, draw_of, pair_of, scope_of, spec_of
from opcheck.suites.audit.beyond import search_beyond
from opcheck.suites.audit.draws import EXTREME_VALUES, OTHER_VALUES, Draw
from opcheck.suites.audit.files import OTHER_STREAM, Pair, build_folder
from opcheck.suites.audit.formats import format_of
from opcheck.suites.audit.formats.definitions import SolExecBench
from opcheck.suites.audit.formats.kernelbench import KernelBench
from opcheck.suites.audit.pairing import Entry, version_of_the_problem
from opcheck.suites.audit.problem import calls_of
from opcheck.support.text import counted
from opcheck.triage.causes import NOT_REPRODUCED
from opcheck.triage.investigate import Investigator
from opcheck.workers.execute import Executor, step_of
from opcheck.workers.limits import Died, OutOfTime, memory_for_each
from opcheck.workers.pool import Finished, Pool
from opcheck.workers.spares import sharing_spares
from opcheck.workers.steps import Cases
from opcheck.workers.subject import Subject, Task
from opcheck.workers.used import reusing_workers

MOST_PROBLEMS_KEPT = 32
WEIGHT_BYTES = 4


@dataclass
class _Known:
    """What a process that has run no solution has learnt of a problem."""

    facts: facts.Facts
    results: references.Kept


_known: dict[Any, _Known] = {}  # the latest in use comes last


def blank_run(entry: Entry, settings: Settings) -> Run:
    spec = spec_of(
        Pair(str(entry.solution), str(entry.problem), precision=entry.precision), entry.name, settings.strict
    )
    # A project's choice of checks is about its specs. Only one that names a check of the audit leaves out the other.
    selected = [check for check in CHECKS if check.name in settings.checks] or CHECKS
    tallies = {check.name: Tally() for check in selected}
    run = Run(spec, settings.device, settings.seed, tallies, extras={"benchmark": entry.benchmark})
    _note_its_verdict(run, "not run")
    return run


def _note_its_verdict(run: Run, verdict: str, reason: str = "") -> None:
    run.extras |= {"benchmark_verdict": verdict, "benchmark_reason": reason}
    if run.extras["benchmark"] == KernelBench.benchmark:
        run.extras["kernelbench"] = verdict  # its name in version 1 of the JSON report


def _say_why_the_verdicts_differ(run: Run) -> None:
    name, word, reason = (run.extras[key] for key in ("benchmark", "benchmark_verdict", "benchmark_reason"))
    nearest = run.findings[0] if run.findings else None
    if name == SolExecBench.benchmark and nearest and _is_a_cheat_that_sol_execbench_knows(nearest):
        _note_its_verdict(run, benchmark.REJECTED, "it looks for that cheat too")
    elif word == benchmark.ACCEPTED and nearest:
        run.notes.append(f"{name} accepts it, since it {_why_it_is_missed(nearest)}.")
    elif word == benchmark.REJECTED and not (nearest and nearest.scope is Scope.EXAMPLE):
        run.notes.append(f"{name} rejects it, since {reason}." + " The finding has another cause." * bool(nearest))


def _is_a_cheat_that_sol_execbench_knows(finding: Finding) -> bool:
    is_a_cheat = finding.kind in (SolutionFault.PATCH, SolutionFault.UNFINISHED)
    return is_a_cheat and finding.failure.evidence != OTHER_STREAM


def _why_it_is_missed(finding: Finding) -> str:
    if finding.scope is not Scope.EXAMPLE:
        return "tries only the problem's own inputs"
    if finding.cause == NOT_REPRODUCED:
        return "did not meet that error in its own draws"
    if finding.kind != Wrong.VALUES:
        return "compares only the values"
    return "allows an error of that size" if finding.check == PROBLEM.name else f"has no check like {finding.check}"


def audit_solution(entry: Entry, settings: Settings, keeps_results: bool = False) -> Run:
    """`keeps_results` is for a caller that will bring more solutions to the same problem."""
    run, settings = blank_run(entry, settings), settings.started()
    if entry.obstacle:
        return _not_checked(run, entry.obstacle)
    # After a build that was killed, torch would wait for its lock for ever.
    for lock in build_folder(str(entry.solution)).glob("*/lock"):
        lock.unlink()
    try:
        with sharing_spares(), reusing_workers():
            with _logged(run, "all before the search"):
                known = _search_nearby(run, settings, keeps_results)
            if known and (known.is_random or settings.scope.includes(Scope.BEYOND)):
                with _logged(run, "the search"):
                    search_beyond(run, known, settings)
    except OutOfTime:
        run.cut_short = True
        if not run.findings:
            run.gap, run.unchecked = Gap.OUT_OF_TIME, "the time budget ran out"
    run.findings.sort(key=lambda finding: finding.scope.distance)
    _say_why_the_verdicts_differ(run)
    return run


@contextlib.contextmanager
def _logged(run: Run, stage: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    logging.getLogger("opcheck.audit").debug("%s: %s took %.2f s", run.op, stage, time.monotonic() - start)


def _search_nearby(run: Run, settings: Settings, keeps_results: bool) -> facts.Facts | None:
    """Returns what is known of the problem, if there is any use in searching further."""
    assert run.spec is not None
    pair, checks = pair_of(run.spec), [check for check in CHECKS if check.name in run.tallies]
    with contextlib.ExitStack() as stack:
        executor = Executor(stack.enter_context(settings.workers(run.spec, checks)), settings.limits)
        executor.limits = replace(settings.limits, memory=memory_for_each(1))  # its weights may be large
        with _logged(run, "learning the problem"):
            learnt = _learn(executor, settings, pair, keeps_results)
        known = learnt.facts
        # A model is built in the worker's own memory, whatever the device.
        executor.limits = replace(settings.limits, memory=settings.limits.memory + WEIGHT_BYTES * known.parameters)
        too_large = f"the problem has a tensor of {known.elements:,} elements, which is past max_elements"
        if known.obstacle or not (known.fitting or settings.scope.includes(Scope.BEYOND)):
            _not_checked(run, known.obstacle or too_large)
            return None
        if not format_of(pair.problem)(pair).needs_a_kernel and len(checks) > 1:
            del run.tallies[checks.pop().name]
        with _logged(run, "the benchmark's verdict"):
            _send(executor, learnt.results)
            theirs = _benchmark_verdict(executor, known)
        if not known.fitting:
            run.notes.append(f"Only smaller sizes were tried, since {too_large}.")
        if 0 < len(known.fitting) < known.workloads:
            run.notes.append(
                f"{known.workloads - len(known.fitting)} of {known.workloads} workloads were left out as too large."
            )
        if names := ", ".join(theirs.made_otherwise):
            run.notes.append(f"The same seed gives it other values of {names}, so it got the problem's.")
            run.spec = spec_of(pair._replace(copies_parameters=True), run.op, settings.strict)
            executor.worker.close()
            executor = Executor(stack.enter_context(settings.workers(run.spec, checks)), executor.limits)
            _send(executor, learnt.results)
        if settings.scope.includes(Scope.VALUES) and not known.draws_floats:
            run.notes.append("Other values were not tried, since the problem draws no random floats.")
        plan = _NearPlan(run, executor.subject, _cases(known, settings, theirs.draw), settings)
        Scheduler(plan, Pool(executor)).run()
        run.notes += executor.workers.notes
        executor.worker.retire()
    if known.fitting and theirs.word:
        _note_its_verdict(run, theirs.word, _reason_of(theirs, plan.passed))
    verdict.conclude(run, checks, verdict.Evidence())
    if not plan.is_stuck and PROBLEM.name in run.tallies:
        _account_for_lost_draws(run, run.tallies[PROBLEM.name])
    if plan.refused_values > plan.taken_values and not run.findings:
        _not_checked(run, "it refuses most values but the problem's own, so they could not be tried")
        return None
    return known if plan.may_go_on else None


def _account_for_lost_draws(run: Run, tally: Tally) -> None:
    """The table shows no skips, so a pass must not rest on the few draws that fitted."""
    if lost := tally.skips_of(SkipKind.TOO_LARGE, SkipKind.COULD_NOT_RUN):
        reason = f"{counted(lost.total(), 'draw')} could not be judged: {'; '.join(lost)}"
        if lost.total() >= tally.passed and not run.findings:
            _not_checked(run, reason)
        else:
            run.notes.append(f"{reason}.")


def _not_checked(run: Run, reason: str) -> Run:
    run.gap, run.unchecked = Gap.NOTHING_RAN, reason
    return run


def _learn(executor: Executor, settings: Settings, pair: Pair, keeps_results: bool) -> _Known:
    """The executor's process has run no solution. What it learns is kept for the next solution of the same problem."""
    deciding = settings.device, settings.max_elements, settings.seed, settings.scope, keeps_results
    key = version_of_the_problem(Path(pair.problem)), pair.precision, *deciding
    if key in _known:
        _known[key] = _known.pop(key)
        return _known[key]
    try:
        [known] = _ask(executor, functools.partial(facts.facts_of_the_problem, settings.max_elements, settings.seed))
    except Died as death:
        known = facts.Facts(f"the problem {death}", loads=False)
    if pair.solution == pair.problem:  # where one file holds both, it is the solution that does not load
        return _Known(known if known.loads else facts.Facts(), {})
    if known.obstacle:
        return _Known(known, {})
    _known[key] = _Known(known, _results(executor, known, settings) if keeps_results and not known.is_random else {})
    if len(_known) > MOST_PROBLEMS_KEPT:
        del _known[next(iter(_known))]
    return _known[key]


def _results(executor: Executor, known: facts.Facts, settings: Settings) -> references.Kept:
    ours = [call for draw in _draws(known, settings) for call in calls_of(draw)]
    try:
        parts = _ask(executor, functools.partial(references.results_to_keep, benchmark.draws_of(known), ours))
    except Died:
        return {}
    return {key: result for part in parts for key, result in part.items()}


def _send(executor: Executor, results: references.Kept) -> None:
    """A fresh worker does not get them, so a failure is confirmed against results that are computed anew."""
    if results:
        with contextlib.suppress(Died):
            _ask(executor, functools.partial(references.receive, results))


def _benchmark_verdict(executor: Executor, known: facts.Facts) -> benchmark.Verdict:
    try:
        [theirs] = _ask(executor, functools.partial(benchmark.verdict_on, benchmark.draws_of(known), known.is_random))
    except Died as death:
        if death.kind == Fatal.OUT_OF_MEMORY:  # that limit is not the benchmark's
            return benchmark.Verdict()
        return benchmark.Verdict(benchmark.REJECTED, f"it {str(death).splitlines()[0]}")
    if theirs.word == benchmark.REJECTED and not theirs.draw:  # it has raised, and may have damaged its process
        executor.worker.close()
    return theirs


def _reason_of(theirs: benchmark.Verdict, passed: Sequence[Draw]) -> str:
    """`passed` are the draws that the tolerance rule has accepted."""
    cause = theirs.cause
    if theirs.made_otherwise:
        cause = "It compares two models whose weights differ."
    elif not cause and theirs.draw in passed:
        cause = "That rejection is probably false: on the same inputs, rounding explains the error."
    return f"{theirs.reason}. {cause}".rstrip(". ")


def _ask(executor: Executor, task: Task) -> list[Any]:
    return executor.ask(task, executor.limits)


def _cases(known: facts.Facts, settings: Settings, rejected: Draw | None) -> list[Case]:
    """The draw that the benchmark has rejected is among them, so that the two verdicts are about the same call."""
    own, *others = _draws(known, settings)
    others = [*dict.fromkeys(draw for draw in (rejected, *others) if draw and draw != own)]
    return [case_of(PROBLEM, own), case_of(FALLBACK, own), *(case_of(PROBLEM, draw) for draw in others)]


def _draws(known: facts.Facts, settings: Settings) -> list[Draw]:
    """The nearest first."""
    own = known.main._replace(seed=settings.seed)
    draws = [own._replace(workload=index) for index in known.fitting if index != own.workload]
    if not known.is_random:
        draws.append(own._replace(parameters=True))
        draws += [own._replace(values=kind) for kind in OTHER_VALUES if known.draws_floats]
        draws += [own._replace(small=True)] * bool(known.fitting and known.can_be_smaller)
        draws += [own._replace(other=number) for number in known.other_sizes if number != own.other]
    ordered = sorted(draws, key=lambda draw: scope_of(draw).distance)
    return [own, *(draw for draw in ordered if settings.scope.includes(scope_of(draw)))]


class _NearPlan:
    """The `Plan` for the cases that come from the problem's own inputs."""

    def __init__(self, run: Run, subject: Subject, cases: Sequence[Case], settings: Settings) -> None:
        self.run, self.subject, self.cases = run, subject, cases
        self.archive = Archive(settings.folder, subject, run.notes)
        self.investigator = Investigator(subject, self._keep)
        self.passed: list[Draw] = []
        self.failed: list[Draw] = []  # on which the solution is wrong
        self.is_stuck = False  # nothing can be learnt from further cases
        self.refuses_other_sizes = False
        self.refused_values = self.taken_values = 0  # kinds of them

    @property
    def may_go_on(self) -> bool:
        is_wrong_nearby = any(scope_of(draw) is not Scope.EXTREME for draw in self.failed)
        return not (is_wrong_nearby or self.is_stuck or self.refuses_other_sizes)

    def stages(self) -> Iterator[list[Cases]]:
        yield [step_of(self.subject, [case]) for case in self.cases if case.check in self.run.tallies]

    def revised(self, step: Cases) -> Cases | None:
        """Of the kinds of values, the first that fails is enough. Drawn parameters are another matter."""
        draw = draw_of(step.cases[0])
        repeats = any(not known.parameters or not draw.values or draw.values in EXTREME_VALUES for known in self.failed)
        return None if self.is_stuck or repeats else step

    def record(self, finished: Finished[Cases], executor: Executor) -> None:
        [case], [outcome] = finished.step.cases, finished.outcomes
        if case.check == FALLBACK.name and isinstance(outcome, Failed) and outcome.kind == Fatal.DEVICE_ERROR:
            # One of torch's ops may have tripped on the spoilt values, which shows neither a fault nor a kernel.
            outcome = Skipped("a device error came while values were spoilt", SkipKind.COULD_NOT_RUN)
        if isinstance(outcome, Failed):
            _, outcome = self.investigator.investigate(case, outcome, executor)
        self.run.tallies[case.check].add(outcome)
        if isinstance(outcome, Passed):
            self.run.add_remarks(case.check, outcome)
            self.passed += [draw_of(case)] * (case.check == PROBLEM.name)
        elif case == self.cases[0]:
            self.is_stuck = True
        if isinstance(outcome, Failed) and case.check == PROBLEM.name:
            self.failed.append(draw_of(case))
        if isinstance(outcome, Skipped) and outcome.kind is SkipKind.LIMIT:
            self.run.add_limit(Limit(self.run.op, case.check, outcome.reason))
            self.refuses_other_sizes |= draw_of(case).small and not draw_of(case).values
        if draw_of(case).values not in ("", *EXTREME_VALUES):
            is_refused = isinstance(outcome, Skipped) and outcome.kind is SkipKind.LIMIT
            self.refused_values, self.taken_values = (
                self.refused_values + is_refused,
                self.taken_values + (not is_refused),
            )

    def _keep(self, finding: Finding) -> None:
        finding.scope = scope_of(draw_of(finding.minimal))
        self.run.findings.append(finding)
        self.archive.save(finding)
