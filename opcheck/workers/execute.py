"""From steps to outcomes. This is the parent's half, which turns the death of a worker into an outcome too."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from opcheck.case import Call, Case, Dense
from opcheck.checks.base import Needs
from opcheck.model.kinds import Fatal, SkipKind
from opcheck.model.outcome import Failed, Outcome, Passed, Skipped
from opcheck.workers.builds import Allowance, Bill, Metered
from opcheck.workers.limits import BUILD_SECONDS, Deadline, Died, Limits, SlowBuild, TooLargeToJudge
from opcheck.workers.steps import BLOCKED, Cases, Step, Variant, baseline_results, damages_the_worker
from opcheck.workers.subject import Subject, Task
from opcheck.workers.worker import Worker, Workers

S = TypeVar("S", bound=Step)

_LOGGER = logging.getLogger("opcheck")
_HOW_THE_REFERENCE_DIES = {Fatal.HANG: "hangs", Fatal.OUT_OF_MEMORY: "runs out of memory"}


@dataclass(frozen=True)
class Running:
    """A step that a worker has begun."""

    step: Step
    executor: Executor
    worker: Worker  # the executor's, or one for this step alone
    early_death: Died | None = None  # of the process that was to make its baseline
    since: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since

    def has_finished(self) -> bool:
        return bool(self.early_death) or self.worker.has_finished()

    def finish(self) -> tuple[list[Outcome], Bill]:
        step, death, answers = self.step, self.early_death, list[Any]()
        if death is None:
            try:
                for answer in self.worker.receive(self.executor.limits_for(step.needs)):
                    answers.append(answer)  # one by one, to keep what came before a death
            except Died as error:
                death = error
        if isinstance(death, SlowBuild):
            return self._given_up(answers, Skipped(str(death), SkipKind.NOT_BUILT)), Bill(wasted=death.seconds)
        if isinstance(death, TooLargeToJudge):
            return self._given_up(answers, Skipped(str(death), SkipKind.TOO_LARGE)), Bill()
        bill = answers.pop() if answers and isinstance(answers[-1], Bill) else Bill()
        if self.worker is not self.executor.worker or any(map(damages_the_worker, answers)):
            self.worker.close()
        has_reference = isinstance(step, Cases) and bool(self.executor.subject.spec.for_call(step.call).reference)
        return outcomes_from(answers, death, len(step.checks), has_reference), bill

    def _given_up(self, answers: Sequence[Outcome], why: Skipped) -> list[Outcome]:
        """For a death that is not the op's doing. The first answer is about the domain."""
        count = len(self.step.checks)
        return [*answers[1:], *[why] * count][:count]


@dataclass(eq=False)
class Job(Generic[S]):
    """A step that may run before its turn."""

    step: S
    allowance: Allowance  # as it was when the step was handed in
    running: Running | None = None
    result: tuple[list[Outcome], Bill] | None = None
    given_up: Deadline = field(default_factory=Deadline)


class Executor:
    """Runs steps in one worker, which it replaces only when that is damaged or a step asks for a fresh one."""

    def __init__(self, workers: Workers, limits: Limits) -> None:
        self.workers, self.limits = workers, limits
        self.ledger = workers.ledger
        self.worker = workers.new()
        self.variant = Variant()
        self._baselines: deque[tuple[tuple[Call, Variant], dict[str, Dense]]] = deque(maxlen=4)

    @property
    def subject(self) -> Subject:
        """With the spec of this executor's variant."""
        subject = self.workers.subject
        assert isinstance(subject, Subject)
        return replace(subject, spec=self.variant.of(subject.spec))

    def under(self, variant: Variant) -> Executor:
        """With the same worker, for the cases of a variant of the spec."""
        other = copy.copy(self)
        other.variant = variant
        return other

    def with_worker(self, worker: Worker) -> Executor:
        other = copy.copy(self)
        other.worker = worker
        return other

    @contextlib.contextmanager
    def fresh(self) -> Iterator[Executor]:
        """An executor whose process has run nothing."""
        executor = self.with_worker(self.workers.new())
        with contextlib.closing(executor.worker):
            yield executor

    def run(self, case: Case) -> Outcome:
        return self.run_together([case])[0]

    def run_together(self, cases: Sequence[Case]) -> list[Outcome]:
        return self.run_step(self._step_of(cases))

    def call_only(self, case: Case) -> Outcome:
        """It passes if the op returns."""
        return self.run_step(replace(self._step_of([case]), only_calls=True))[0]

    def call_unasked(self, case: Case) -> Outcome:
        """As `call_only`, without asking the reference whether the call is valid."""
        return self.run_step(replace(self._step_of([case]), only_calls=True, is_valid=True))[0]

    def _step_of(self, cases: Sequence[Case]) -> Cases:
        return replace(step_of(self.subject, cases), variant=self.variant)

    def ask(self, task: Task, limits: Limits, call: Call | None = None) -> list[Any]:
        """The answers of a task that is no step, and may be about one call. Raises `Died`."""
        metered = Metered(task, self.ledger.allowance, str(call.describe()) if call else "")
        answers = list(self.worker.run(metered, limits))
        if answers and isinstance(answers[-1], Bill):
            self.ledger.add(answers.pop())
        return answers

    def run_fresh(self, case: Case) -> Outcome:
        with self.fresh() as executor:
            return executor.run_first(case)

    def run_first(self, case: Case) -> Outcome:
        """For an executor that has run nothing. Its own worker then does for a case that needs a fresh one."""
        return self.run_step(self._step_of([case]), in_own_worker=True)[0]

    def run_step(self, step: Step, in_own_worker: bool = False) -> list[Outcome]:
        """An outcome for each of its checks."""
        outcomes, bill = self.begin(step, self.ledger.allowance, in_own_worker).finish()
        self.ledger.add(bill)
        _LOGGER.debug("tried: %s, %s", ", ".join(step.checks), ", ".join(type(each).__name__ for each in outcomes))
        return outcomes

    def begin(self, step: Step, allowance: Allowance, in_own_worker: bool = False) -> Running:
        """The step must then be finished, or its worker closed."""
        worker = self.workers.new() if step.needs.fresh_worker and not in_own_worker else self.worker
        if step.needs.baseline:
            assert isinstance(step, Cases)
            try:
                step = self._with_baseline(step)
            except Died as death:
                return Running(step, self, worker, death)
        label = str(step.call.describe()) if isinstance(step, Cases) else ""
        # A check that compiles is as costly as the user has asked it to be.
        task = step if step.needs.compiler else Metered(step, allowance.with_programs(step.needs.programs), label)
        worker.send(task, self.limits_for(step.needs))
        return Running(step, self, worker)

    def allowance_for(self, step: Step) -> Allowance:
        builds = step.needs.builds
        return self.ledger.allowance_of(step.checks[0], builds) if builds else self.ledger.allowance

    def limits_for(self, needs: Needs) -> Limits:
        seconds = max(self.limits.seconds, BUILD_SECONDS) if needs.compiler else self.limits.seconds
        return replace(self.limits, seconds=seconds * needs.patience)

    def _with_baseline(self, step: Cases) -> Cases:
        """Several sequences end in the same call, and each baseline costs a process."""
        key = step.call, step.variant
        if (baseline := next((known for other, known in self._baselines if other == key), None)) is None:
            with self.fresh() as fresh:
                baseline = dict(fresh.ask(functools.partial(baseline_results, *key), self.limits, step.call))
            self._baselines.append((key, baseline))
        return replace(step, baseline=baseline)


def step_of(subject: Subject, cases: Sequence[Case], patience: float = 1) -> Cases:
    """The step for cases that end in the same call. It needs whatever any of them does."""
    each = [subject.check(case.check).needs(subject.spec, case) for case in cases]
    needs = Needs(
        fresh_worker=any(needs.fresh_worker for needs in each),
        baseline=any(needs.baseline for needs in each),
        compiler=any(needs.compiler for needs in each),
        patience=max(patience, *(needs.patience for needs in each)),
        programs=max(needs.programs for needs in each),
        builds=max(needs.builds for needs in each),
    )
    return Cases(tuple(cases), needs)


def outcomes_from(answers: Sequence[Outcome], death: Died | None, count: int, has_reference: bool) -> list[Outcome]:
    """`count` outcomes, from what a step answered before it ended or its worker died."""
    if death and not answers and has_reference:
        # The first answer comes once the reference has run, so the op has not been called.
        return [
            Skipped(f"the reference {_HOW_THE_REFERENCE_DIES.get(death.kind, 'crashes')}", SkipKind.OUTSIDE)
        ] * count
    domain, *outcomes = answers or [Passed()]
    if death:
        outcomes = [*outcomes[: count - 1], Failed(death.kind, str(death))]
    last = outcomes[-1] if outcomes else domain
    rest = last if not outcomes or (isinstance(last, Skipped) and (last.outside or last.turned_away)) else BLOCKED
    return outcomes + [rest] * (count - len(outcomes))
