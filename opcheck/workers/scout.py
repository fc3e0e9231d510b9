"""The worker that goes ahead of the search, and only runs the op dry.

It builds the kernels that the coming calls need, and surveys the op's thresholds. A dry run leaves garbage where
kernels would have written, which may reach the op's caches or the device. So no case runs in this worker.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from opcheck.case import Call
from opcheck.compat.triton.ahead import AHEAD, compile_ahead
from opcheck.compat.triton.compiles import KERNEL_PRICE, Compilation, postponing_compilations
from opcheck.workers import child
from opcheck.workers.builds import Metered
from opcheck.workers.limits import Died, Limits
from opcheck.workers.process import WorkerError
from opcheck.workers.subject import Subject, Task
from opcheck.workers.survey import Survey, dry_run
from opcheck.workers.worker import Workers

MOST_PATH_CALLS = 48
FEWEST_CORES = 3  # with fewer, the dry runs cost as much as building side by side saves


class Scout:
    def __init__(self, workers: Workers, limits: Limits) -> None:
        self.worker, self.ledger, self.limits = workers.new(), workers.ledger, limits
        self.device = workers.subject.device

    @property
    def _builds_ahead(self) -> bool:
        return bool(self.ledger.keys) and self.device != "cpu" and (os.cpu_count() or 1) >= FEWEST_CORES

    def ask(self, task: Task) -> list[Any]:
        self._send(task)
        return self.answers()

    def build(self, calls: Iterable[Call], budget: float) -> None:
        """What these calls will compile, forward and backward, if the op has compiled anything so far."""
        if self._builds_ahead:
            self.ask(functools.partial(_build, list(calls), budget, self.ledger.keys))

    def begin_survey(self, budget: float) -> None:
        """`answers` then gives the calls that it proposes. The budget is for their kernels."""
        self._send(functools.partial(_survey, budget if self._builds_ahead else 0, self.ledger.keys))

    def answers(self) -> list[Any]:
        """There are none where a dry run has damaged the worker."""
        try:
            *answers, bill = self.worker.receive(self.limits)
        except (Died, WorkerError):
            return []
        self.ledger.paths.merge(bill.paths)
        return answers

    def _send(self, task: Task) -> None:
        checked = functools.partial(_leaving_the_device_sound, task)
        self.worker.send(Metered(checked, self.ledger.keys | {AHEAD}, "", self.ledger.widest_built), self.limits)


def _leaving_the_device_sound(task: Task, subject: Subject) -> Iterator[Any]:
    """Or it raises, and the next task gets another process."""
    yield from task(subject)
    if subject.device.startswith("cuda") and child.serving:
        torch.cuda.synchronize()


def _survey(budget: float, built: Collection[str], subject: Subject) -> Iterator[Call]:
    calls = list(itertools.islice(Survey(subject.spec, subject.device).calls(), MOST_PATH_CALLS))
    yield from _build(calls, budget, built, subject)
    yield from calls


_built_here: set[str] = set()


def _build(calls: Sequence[Call], budget: float, built: Collection[str], subject: Subject) -> Iterator[Call]:
    """A task with no answers."""
    needed: dict[str, Compilation] = {}
    for call in calls if child.serving else ():
        if len(needed) * KERNEL_PRICE >= budget:
            break
        for each in _compilations_of(call, subject):
            if each.key not in built and each.key not in _built_here:
                needed.setdefault(each.key, each)
    _built_here.update(each.key for each in compile_ahead([*needed.values()], budget))
    yield from ()


def _compilations_of(call: Call, subject: Subject) -> list[Compilation]:
    found: list[Compilation] = []
    trace = dry_run(subject.spec, call, subject.device)
    for launch in trace.skipped if trace else ():
        with contextlib.suppress(Exception), postponing_compilations(found):  # the real launch will raise it too
            launch(warmup=True)
    return found
