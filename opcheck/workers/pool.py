"""Workers that run steps ahead of their turn. Each takes the next as soon as it is free."""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Generic

from opcheck.model.outcome import Failed, Outcome
from opcheck.workers.execute import Executor, Job, Running, S
from opcheck.workers.forerunner import Forerunner
from opcheck.workers.limits import Deadline
from opcheck.workers.worker import Worker

# A slow step should leave the other workers something to do, and a plan that ends should have little left to wait for.
MOST_STEPS_AHEAD, MOST_SECONDS_AHEAD = 16, 1.0  # for each worker
PATIENCE_WITH_A_DROPPED_STEP = 1.0  # seconds, which is about what a new worker takes
# Seconds. With quicker steps the search is over before a worker that has yet to be started would have paid for that.
STEP_WORTH_A_WORKER = 0.1


@dataclass(frozen=True)
class Finished(Generic[S]):
    step: S
    outcomes: list[Outcome]
    worker: Worker


class Pool:
    """The caller's executor runs only a step whose turn has come, and so is free whenever a result is read."""

    def __init__(self, executor: Executor, jobs: int = 1, forerunner: Forerunner | None = None) -> None:
        self.executor, self.ledger, self.jobs = executor, executor.ledger, jobs
        self._forerunner = forerunner or Forerunner(executor)
        self._seconds = deque[float](maxlen=9)  # of the last steps
        self._idle: list[Executor] = []
        self._unread: list[Job] = []
        self._busy: dict[Job, Running] = {}  # in the pool's own workers
        self._is_tending = False
        executor.workers.pool = self if jobs > 1 else None

    @property
    def capacity(self) -> int:
        """How many steps to hand in before the first of them is read."""
        if not self._size:
            return 1
        return self.jobs * min(math.ceil(MOST_SECONDS_AHEAD / statistics.median(self._seconds)), MOST_STEPS_AHEAD)

    @property
    def _size(self) -> int:
        return len(self._idle) + len(self._busy)

    def submit(self, step: S) -> Job[S]:
        job = self._forerunner.hand_over(step) or Job(step, self.executor.allowance_for(step))
        if job.running and not job.result:
            self._busy[job] = job.running
        if not (self._unread or job.running):
            job.running = self.executor.begin(step, job.allowance)
        self._unread.append(job)
        self.tend()
        return job

    def holds(self, job: Job) -> bool:
        """Whether the job goes as it would with what may be built now."""
        allowance = self.executor.allowance_for(job.step)
        if job.running is None:
            job.allowance = allowance
        covers_it = job.result and allowance.with_programs(job.step.needs.programs).covers(job.result[1])
        return job.allowance == allowance or bool(covers_it)

    def drop(self, job: Job) -> None:
        self._unread.remove(job)
        job.given_up = Deadline.after(PATIENCE_WITH_A_DROPPED_STEP)
        if job.running and job.running.executor is self.executor:
            job.running.worker.close()

    def read(self, job: Job[S]) -> Finished[S]:
        self._unread.remove(job)
        while not (job.result and job.running):
            job.running = job.running or self.executor.begin(job.step, job.allowance)
            self._finish(job, job.running)
        outcomes, bill = job.result
        self.ledger.add(bill, job.step.checks[0] if job.step.needs.builds else None)
        self._grow()
        self.tend()
        return Finished(job.step, outcomes, job.running.executor.worker)

    def tend(self) -> list[Connection]:
        if self._is_tending:  # beginning a step may mean waiting for its baseline
            return []
        self._is_tending = True
        try:
            ahead = self._forerunner.tend()
            self._free_workers()
            self._begin_more()
        finally:
            self._is_tending = False
        return ahead + [each for running in self._busy.values() for each in running.worker.connections]

    def _grow(self) -> None:
        """The search never waits for the pool's workers to start."""
        workers, wanted = self.executor.workers, self.jobs - self._size
        if self.jobs == 1 or wanted <= 0 or self.ledger.has_graphs:
            return
        if len(self._seconds) == self._seconds.maxlen and statistics.median(self._seconds) > STEP_WORTH_A_WORKER:
            workers.prepare(wanted)
        self._idle[:0] = [self.executor.with_worker(each) for each in workers.at_hand(wanted)]

    def _free_workers(self) -> None:
        for job, running in list(self._busy.items()):
            if running.has_finished():
                self._finish(job, running)
            elif job.given_up.passed:
                running.worker.close()
                del self._busy[job]

    def _begin_more(self) -> None:
        """Graphs are kept in memory, so each worker would have to compile an op's graphs again."""
        for job in self._unread if not self.ledger.has_graphs else ():
            if self._idle and job.running is None:
                executor = self._idle.pop()  # the one that ran last, so that no worker starts without need
                job.running = self._busy[job] = executor.begin(job.step, job.allowance)

    def _finish(self, job: Job, running: Running) -> None:
        self._busy.pop(job, None)
        job.result, worker = running.finish(), running.executor.worker
        self._seconds.append(running.seconds)
        if worker.has_explored and any(isinstance(outcome, Failed) for outcome in job.result[0]):
            worker.close()  # what it ran there may be to blame, and is in no history
            job.running = job.result = None
        if running.executor is not self.executor and not worker.has_ended:
            self._idle.append(running.executor)
