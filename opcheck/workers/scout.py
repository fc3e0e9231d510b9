"""A worker that goes ahead of the search, and gives no verdict.

It builds the kernels that the coming calls need, or surveys the op's thresholds. A dry run leaves garbage where
kernels would have written, which may reach the op's caches or the device. So no failure in this worker counts.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcheck.case import Call
from opcheck.compat.triton.ahead import AHEAD, compile_ahead
from opcheck.compat.triton.compiles import KERNEL_PRICE, Compilation, postponing_compilations
from opcheck.support.gpu_memory import taking_at_most
from opcheck.workers import child
from opcheck.workers.builds import Bill, Metered
from opcheck.workers.limits import NEVER, Deadline, Died, Limits
from opcheck.workers.process import WorkerError
from opcheck.workers.steps import Step
from opcheck.workers.subject import Subject
from opcheck.workers.survey import Survey, dry_run
from opcheck.workers.worker import Workers

FEWEST_CORES = 3  # with fewer, the dry runs cost as much as building side by side saves
GPU_SHARE = 1 / 8  # of the free memory; an op may allocate by a count that no kernel has written

DryTask = Callable[[Subject], Iterable[Any] | None]


class Scout:
    def __init__(self, workers: Workers, limits: Limits) -> None:
        self.worker, self.ledger, self.limits = workers.for_exploring(), workers.ledger, limits
        self.can_build = workers.subject.device != "cpu" and workers.cores >= FEWEST_CORES
        self.is_busy = False
        self._expects_builds = isinstance(workers.subject, Subject) and workers.subject.spec.has_cheap_builds

    @property
    def builds_ahead(self) -> bool:
        """Whether it can, and the op is known to compile anything."""
        return self.can_build and (self._expects_builds or bool(self.ledger.keys))

    def building(self, calls: Iterable[Call], budget: float) -> DryTask:
        """The task that builds what these calls will compile, forward and backward."""
        return functools.partial(_build, list(calls), budget, self.ledger.keys)

    def surveying(self, budget: float) -> DryTask:
        """The task that proposes calls. The budget is for their kernels."""
        return functools.partial(_survey, budget if self.builds_ahead else 0, self.ledger.keys)

    def rehearsing(self, steps: Sequence[Step]) -> DryTask:
        """The task that runs steps only for the kernels that they build ahead."""
        return functools.partial(_rehearse, steps)

    def ask(self, task: DryTask) -> list[Any]:
        self.begin(task)
        return self.answers()

    def begin(self, task: DryTask) -> None:
        allowance = replace(self.ledger.allowance, keys=self.ledger.keys | {AHEAD})
        self.worker.send(Metered(functools.partial(_leaving_the_device_sound, task), allowance), self.limits)
        self.is_busy = True

    def listen(self) -> bool:
        """Read what it has said so far, or it would stop at a full pipe. Returns whether that was all."""
        return self.is_busy and self.worker.has_finished()

    def answers(self, ends: Deadline = NEVER) -> list[Any]:
        """Of the task that it has begun, if any, up to where a dry run has damaged it or a build took too long."""
        was_busy, self.is_busy, answers = self.is_busy, False, list[Any]()
        with contextlib.suppress(Died, WorkerError):
            for answer in self.worker.receive(replace(self.limits, ends=ends)) if was_busy else ():
                if isinstance(answer, Bill):
                    self.ledger.paths.merge(answer.paths)
                else:
                    answers.append(answer)
        return answers

    def retire(self) -> None:
        """Hand its worker on, unless that is in the middle of a task."""
        if self.listen():
            self.answers()
        if self.is_busy:
            self.worker.close()
        self.is_busy = False
        self.worker.retire()


def _leaving_the_device_sound(task: DryTask, subject: Subject) -> Iterator[Any]:
    """Or it raises, and the next task gets another process."""
    is_on_a_gpu = subject.device.startswith("cuda") and child.serving
    with taking_at_most(GPU_SHARE, subject.device) if is_on_a_gpu else contextlib.nullcontext():
        yield from task(subject) or ()


def _survey(budget: float, built: Collection[str], subject: Subject) -> Iterator[Call]:
    yield from (calls := list(Survey(subject.spec, subject.device).calls()))
    _build(calls, budget, built, subject)


def _rehearse(steps: Sequence[Step], subject: Subject) -> None:
    for step in steps:
        list(step(subject))


_built_here: set[str] = set()


def _build(calls: Sequence[Call], budget: float, built: Collection[str], subject: Subject) -> None:
    needed: dict[str, Compilation] = {}
    for call in calls if child.serving else ():
        if len(needed) * KERNEL_PRICE >= budget:
            break
        for each in _compilations_of(call, subject):
            if each.key not in built and each.key not in _built_here:
                needed.setdefault(each.key, each)
    _built_here.update(each.key for each in compile_ahead([*needed.values()], budget))


def _compilations_of(call: Call, subject: Subject) -> list[Compilation]:
    found: list[Compilation] = []
    trace = dry_run(subject.spec, call, subject.device)
    for launch in trace.skipped if trace else ():
        with contextlib.suppress(Exception), postponing_compilations(found):  # the real launch will raise it too
            launch(warmup=True)
    return found
