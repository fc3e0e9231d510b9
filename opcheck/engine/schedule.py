"""The one loop that runs steps: a spec's search, a sweep's entry and a replay are each a `Plan` for it.

Steps run side by side, but are recorded in order, and each is judged by what was known just before it. So the number
of workers does not change the findings.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, Protocol

from opcheck.workers.execute import Executor, Job, S
from opcheck.workers.pool import Finished, Pool


class Plan(Protocol[S]):
    def stages(self) -> Iterator[Iterable[S]]:
        """Each stage is asked for only when every step of the one before has been recorded."""

    def revised(self, step: S) -> S | None:
        """The step as it should run given what has been recorded, or None. Once that is None, it stays None."""

    def record(self, finished: Finished[S], executor: Executor) -> None:
        """`executor` is free to run more."""


class Scheduler(Generic[S]):
    def __init__(self, plan: Plan[S], pool: Pool) -> None:
        self.plan, self.pool = plan, pool
        self.ahead: deque[tuple[S, Job[S]]] = deque()  # each step as planned, with its job; the oldest first

    def run(self) -> None:
        for stage in self.plan.stages():
            for planned in stage:  # the next step is made while the earlier ones run
                while len(self.ahead) >= self.pool.capacity:
                    self._record_oldest()
                if (due := self.plan.revised(planned)) is not None:
                    self.ahead.append((planned, self.pool.submit(due)))
            while self.ahead:
                self._record_oldest()

    def _record_oldest(self) -> None:
        planned, submitted = self.ahead.popleft()
        job = self._up_to_date(planned, submitted)
        if job is not submitted:  # a step before it has found something since, which may change the next ones too
            self.ahead = deque((step, new) for step, old in self.ahead if (new := self._up_to_date(step, old)))
        if job:
            self.plan.record(self.pool.read(job), self.pool.executor)

    def _up_to_date(self, planned: S, job: Job[S]) -> Job[S] | None:
        due = self.plan.revised(planned)
        if due == job.step and self.pool.holds(job):
            return job
        self.pool.drop(job)
        return None if due is None else self.pool.submit(due)
