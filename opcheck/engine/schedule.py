"""The one loop that runs steps: a spec's search, a sweep's entry and a replay are each a `Plan` for it.

Steps run side by side, but are recorded in order, and each is judged by what was known just before it. So the number
of workers does not change the findings.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from opcheck.model.outcome import Outcome
from opcheck.workers.execute import Executor
from opcheck.workers.steps import Step

S = TypeVar("S", bound=Step)


class Plan(Protocol[S]):
    def stages(self) -> Iterator[Iterable[S]]:
        """Each stage is asked for only when every step of the one before has been recorded."""

    def revised(self, step: S) -> S | None:
        """The step as it should run given what has been recorded, or None. Once that is None, it stays None."""

    def record(self, step: S, outcomes: Sequence[Outcome], executor: Executor) -> None:
        """`executor` ran the step, and is free to run more."""


class Scheduler(Generic[S]):
    def __init__(self, plan: Plan[S], executors: Sequence[Executor]) -> None:
        self.plan = plan
        self.idle = deque(executors)
        self.running: deque[tuple[S, S, Executor]] = deque()  # each step as planned and as submitted, the oldest first

    def run(self) -> None:
        for stage in self.plan.stages():
            for step in stage:  # the next step is made while the earlier ones run
                if not self.idle:
                    self._finish_oldest()
                self._start(step)
            while self.running:
                self._finish_oldest()

    def _start(self, planned: S) -> None:
        if submitted := self.plan.revised(planned):
            executor = self.idle.popleft()
            executor.submit(submitted)
            self.running.append((planned, submitted, executor))

    def _finish_oldest(self) -> None:
        planned, submitted, executor = self.running.popleft()
        due = self.plan.revised(planned)
        if due != submitted or executor.is_outdated:  # a step before it has found something since
            executor.abandon()
            if due:
                executor.submit(due)
        if due:
            self.plan.record(due, executor.collect(), executor)
        self.idle.append(executor)
