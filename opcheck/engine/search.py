"""One spec's run: saved failures, fixed corners, random calls, and then the costly checks."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from opcheck.case import Call, Case
from opcheck.checks.base import Check
from opcheck.compat import preload
from opcheck.engine.archive import Archive
from opcheck.engine.execute import Executor, compiles
from opcheck.engine.investigate import TOO_SLOW, Investigator
from opcheck.engine.settings import Settings, present_device
from opcheck.engine.verdict import Evidence
from opcheck.isolation.choice import start_worker
from opcheck.isolation.worker import Subject
from opcheck.outcome import Failed, Outcome, Skipped
from opcheck.report import Finding, Run, Tally
from opcheck.spec import Spec
from opcheck.strategies.calls import sample
from opcheck.strategies.corners import corners
from opcheck.strategies.inputs import plain_call
from opcheck.tensors import cpu_by_default

Progress = Callable[[Run, str, int, int], None]  # the run so far, its stage, steps done, steps in all
POOL = 240  # calls kept for the costly checks
HISTORY = 200  # calls kept to explain a failure that needs earlier ones
MAX_HANGS = 2  # each costs a whole timeout


def run_spec(
    spec: Spec, settings: Settings, progress: Progress | None = None, calls: Iterable[Call] | None = None
) -> Run:
    """Search a spec's domain for faults. Ctrl-C returns what was found so far, marked as interrupted.

    `calls` takes the place of the drawn ones, for a domain that is small enough to list.
    """
    for param in spec.tensors.values():
        present_device(param.device or "cpu")
    run = Run(spec, settings.device, settings.seed, {check.name: Tally() for check in settings.checks_of(spec)})
    search = None
    try:
        if settings.compile:
            preload(compiler=True)
        worker, note = start_worker(Subject(spec, settings.device), settings.isolation)
        run.notes += filter(None, [note])
        with contextlib.closing(worker), cpu_by_default():
            search = _Search(run, settings, Executor(spec, worker, settings.timeout), progress or (lambda *_: None))
            search.search(_drawn_calls(spec, settings) if calls is None else calls)
    except KeyboardInterrupt:
        run.interrupted = True
        if search and search.investigator.pending:
            search.keep(search.investigator.pending)
    return run


def _drawn_calls(spec: Spec, settings: Settings) -> Iterator[Call]:
    """At least a quarter of them are random, however short the run."""
    fixed = itertools.chain(filter(None, [spec.example]), corners(spec, settings.seed % 2**32))
    yield from itertools.islice(fixed, settings.max_examples - settings.max_examples // 4)
    yield from sample(spec, settings.seed)


class _Search:
    def __init__(self, run: Run, settings: Settings, executor: Executor, progress: Progress) -> None:
        self.run, self.spec, self.settings, self.executor, self.progress = run, run.spec, settings, executor, progress
        self.checks = settings.checks_of(self.spec)
        self.archive = Archive(settings.folder, self.spec, settings.device)
        self.investigator = Investigator(executor, settings.device, [*run.tallies], self.keep)
        self.pool: list[Call] = []
        self.first_calls: list[Call] = []
        self.last_calls: deque[Call] = deque(maxlen=HISTORY)
        self.evidence = Evidence(self.spec)
        self.hangs = 0
        self.too_slow = math.inf  # the elements of the smallest call that has run out of time without hanging

    def keep(self, finding: Finding) -> None:
        self.run.findings.append(finding)
        self.run.notes += self.archive.save(finding)

    def search(self, calls: Iterable[Call]) -> None:
        self.replay_saved()
        total = self.settings.max_examples
        # Calls outside the domain do not use up the examples, within reason.
        for index, call in enumerate(itertools.islice(calls, 2 * total)):
            if _elements(call) < self.too_slow:
                self.try_call(index, self.survivable(call))
            self.progress(self.run, "search", self.evidence.accepted, total)
            always_dies = any(c.finding.failure.fatal and not c.triggers for c in self.investigator.causes)
            if self.evidence.accepted >= total or always_dies or self.hangs >= MAX_HANGS:
                break
        # `compile` comes before the compiled cases of `grad`, which would only repeat its finding.
        for check in sorted(self.checks, key=lambda check: check.on_each is not None):
            self.run_costly(check)
        self.conclude()

    def run_costly(self, check: Check) -> None:
        cases = list(check.afterwards(self.spec, self.pool, self.settings.effort)) if check.afterwards else []
        if not cases and not check.on_each:
            self.run.tallies[check.name].add(Skipped("no call passed the cheaper checks"))
        for done, case in enumerate(cases):
            self.progress(self.run, check.name, done, len(cases))
            broken = [f for f in self.run.findings if compiles(f.minimal) and f.kind != "recompiles"]
            if not (compiles(case) and broken) and self.hangs < MAX_HANGS:
                first_calls_matter = "after_inference" in case.options
                self.record(case, (self.executor.run_fresh if first_calls_matter else self.executor.run)(case))

    def replay_saved(self) -> None:
        """They run before anything else. One that passes now is not counted, so that a seed gives the same counts."""
        for case in self.archive.cases(self.settings.earlier):
            if case.check in self.run.tallies and (self.settings.compile or not compiles(case)):
                if isinstance(outcome := self.executor.run_fresh(case), Failed):
                    self.investigator.investigate(case, outcome, minimal=True)

    def survivable(self, call: Call) -> Call:
        """Clear of the crashes and hangs found so far: each repeat would cost a process, or a timeout."""
        for cause in self.investigator.causes:
            call = cause.avoided(call) if cause.finding.failure.fatal else call
        return call

    def try_call(self, index: int, call: Call) -> None:
        wanted = ((check, check.on_each(index, call)) for check in self.checks if check.on_each)
        cases = [Case(check.name, (call,), options) for check, options in wanted if options is not None]
        # A costly check that is run alone still needs calls on which the op is right.
        silent = [] if "dense" in self.run.tallies else [Case("dense", (call,))]
        outcomes = self.executor.run_all(silent + cases, first=not index and self.spec.example is None)
        for case, outcome in zip(cases, outcomes[len(silent) :]):
            self.record(case, outcome)
        if not self.evidence.add(call, {case.check: outcome for case, outcome in zip(silent + cases, outcomes)}):
            return
        self.run.coverage.add(call)
        (self.first_calls if len(self.first_calls) < 8 else self.last_calls).append(call)
        sound = not any(
            isinstance(o, Failed) and c.check not in ("grad", "modes") for c, o in zip(silent + cases, outcomes)
        )
        if sound and len(self.pool) < POOL:
            self.pool.append(call)

    def record(self, case: Case, outcome: Outcome) -> None:
        check = case.check
        if isinstance(outcome, Failed):
            check, outcome = self.investigator.investigate(case, outcome, [*self.first_calls, *self.last_calls])
            self.hangs += isinstance(outcome, Failed) and outcome.kind == "hang"
            # A call of ordinary size was slow for another reason, such as a kernel to build.
            if outcome == TOO_SLOW and _elements(case.call) > 4 * _elements(plain_call(self.spec)):
                self.too_slow = min(self.too_slow, _elements(case.call))
        if isinstance(outcome, Failed) or "count" not in case.options:  # counting graphs does not reach Inductor
            self.run.tallies[check].add(outcome)

    def conclude(self) -> None:
        run = self.run
        distinct = [id(cause.finding) for cause in self.investigator.distinct_causes()]
        run.findings = [finding for finding in run.findings if id(finding) in distinct]
        run.findings.sort(key=lambda finding: [*run.tallies].index(finding.check))
        for finding in run.findings:  # a saved case may be all that failed
            run.tallies[finding.check].failed = max(run.tallies[finding.check].failed, 1)
        if self.hangs >= MAX_HANGS:
            run.notes.append("The op hung again, so the search was cut short.")
        if self.too_slow < math.inf:
            run.notes.append(f"Calls of {self.too_slow:,} elements or more were left out as too slow.")
        run.notes += self.evidence.notes(run)
        run.unchecked = "" if run.findings else self.evidence.why_no_pass(run)


def _elements(call: Call) -> int:
    return sum(tensor.numel for tensor in call.tensors.values())
