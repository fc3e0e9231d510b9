"""Workers that are started ahead of need, with the op's modules imported and the device running.

They come from a second template that has done those imports. Some libraries start CUDA or threads on import, which no
fork survives. Then each spare does the imports itself, while the worker before it is still in use.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import torch

from opcheck.compat import counting_gpus_as
from opcheck.support.garbage import no_garbage_collection
from opcheck.trial.settings import Tf32Settings
from opcheck.workers import child
from opcheck.workers.device import first_uses, start_device, starting_the_driver
from opcheck.workers.fork import LEAVE_CUDA_ALONE, accelerator_started
from opcheck.workers.limits import Deadline, Died
from opcheck.workers.messages import Answer, Done
from opcheck.workers.pickling import Import
from opcheck.workers.process import Process
from opcheck.workers.template import Template, base_template, serve_forks

MOST_SPARES = 4  # each holds a CUDA context of about 0.5 GiB
# The driver makes one context at a time, for all processes. So spares are added only for a run that uses up workers.
WORKERS_FOR_EACH_SPARE = 3
CORES_FOR_EACH_SPARE = 2


@dataclass(frozen=True)
class Surroundings:
    """What a clean process needs in order to be like the caller."""

    folder: str
    environment: dict[str, str]
    path: list[str]
    arguments: list[str]
    default_dtype: torch.dtype
    deterministic_mode: int
    tf32: Tf32Settings
    gpus: int

    @classmethod
    def here(cls) -> Surroundings:
        numerics = torch.get_default_dtype(), torch.get_deterministic_debug_mode(), Tf32Settings.here()
        return cls(os.getcwd(), dict(os.environ), list(sys.path), list(sys.argv), *numerics, torch.cuda.device_count())

    def enter(self) -> None:
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment | LEAVE_CUDA_ALONE)
        sys.path[:] = self.path
        sys.argv[:] = self.arguments
        torch.set_default_dtype(self.default_dtype)
        torch.set_deterministic_debug_mode(self.deterministic_mode)
        self.tf32.apply()

    def load(self, imports: Sequence[Import]) -> None:
        with counting_gpus_as(self.gpus):
            for each in imports:
                each.load()


class Spares:
    def __init__(self, imports: Sequence[Import], device: str, deadline: Deadline, cores: int) -> None:
        """A run that has few cores shares the machine, and so the driver too."""
        self.imports, self.device, self.deadline = imports, device, deadline
        self.most = min(max(cores // CORES_FOR_EACH_SPARE, 1), MOST_SPARES)
        self.surroundings = Surroundings.here()
        self.wanted = 1
        self.base = base_template(os.getpid())
        self.waiting: deque[Process] = deque()
        self.started: list[Process] = []
        self.taken = 0
        self._has_served_a_search = False
        # Those for inference and the scout do not wait for the second template, which may be of no use.
        for _ in range(min(2, self.most)):
            self._start_spare(self.base)
        self.second = Template()
        self.second_process = self.base.fork(deadline)
        self.second_process.send(functools.partial(_become_template, self.surroundings, imports))
        with self.second.their_end as end:
            self.second_process.send_descriptor(end.fileno())

    def take(self) -> Process:
        """A process that has run nothing. It is given its subject next."""
        if self.taken:  # so the imports work, and a death may be chance, as where memory was short for a moment
            with contextlib.suppress(Died):
                return self._next()
        return self._next()

    def _next(self) -> Process:
        self.reserve(1)
        process = self.waiting.popleft()
        process.deadline = self.deadline  # it may have been started for an earlier run
        if self.taken and not process.has_finished():
            self.wanted = max(self.wanted, min(1 + self.taken // WORKERS_FOR_EACH_SPARE, self.most))
        self.taken += 1
        list(process.answers())
        self.reserve(self.wanted)
        return process

    @property
    def to_spare(self) -> int:
        """How many could be taken at once, leaving one for a failure."""
        return min(len([*itertools.takewhile(Process.has_finished, self.waiting)]), max(len(self.waiting) - 1, 0))

    def reserve(self, count: int) -> None:
        """Start more, unless so many are waiting."""
        if len(self.waiting) < count:
            source = self._source
            while len(self.waiting) < count:
                self._start_spare(source)

    def reserve_for(self, jobs: int) -> None:
        """The workers of the first search that has several jobs: its own, its pool's, and one for a failure."""
        if jobs > 1 and not self._has_served_a_search:
            self._has_served_a_search = True
            self.reserve(jobs + 1)

    def kill(self) -> None:
        for process in self.started:
            process.kill()

    def close(self) -> None:
        self.kill()
        if self.device == "cpu":
            self._reap()
        else:  # the driver takes up to a second to end their contexts
            threading.Thread(target=self._reap).start()

    def _reap(self) -> None:
        for process in self.started:
            process.join()
        self.second_process.join()  # last, since it reports the end of its children
        self.second.close()

    @functools.cached_property
    def _source(self) -> Template:
        with contextlib.suppress(Died):
            [is_fit_to_fork] = self.second_process.answers()
            if is_fit_to_fork:
                return self.second
            self._add(self.second_process)  # it has done the imports, and so is a spare like any other
        self.wanted = min(2, self.most)  # each now takes seconds, and a failure needs two
        return self.base

    def _start_spare(self, template: Template) -> None:
        # All but the latest of the ended ones are long gone, so this does not wait. It frees their descriptors.
        for ended in [process for process in self.started if not process.alive][:-MOST_SPARES]:
            ended.join()
            self.started.remove(ended)
        process = template.fork(self.deadline)
        process.send(child.serve)
        self._add(process)

    def _add(self, process: Process) -> None:
        process.send(functools.partial(_warm_up, self.surroundings, self.imports, self.device))
        self.waiting.append(process)
        self.started.append(process)


def _warm_up(surroundings: Surroundings, imports: Sequence[Import], device: str, _: object) -> Iterator[None]:
    surroundings.enter()  # first, since the driver crashes if the environment is replaced while it reads that
    with no_garbage_collection(), starting_the_driver(device):
        surroundings.load(imports)
    gc.freeze()  # so that no later collection scans the libraries
    start_device(device)
    child.do_when_idle(first_uses(device))
    yield


def _become_template(surroundings: Surroundings, imports: Sequence[Import], connection: Connection) -> NoReturn:
    requests = recv_handle(connection)
    torch.set_num_threads(1)
    surroundings.enter()
    with no_garbage_collection():
        surroundings.load(imports)
    connection.send(Answer(is_fit_to_fork := threading.active_count() == 1 and not accelerator_started()))
    connection.send(Done())
    if not is_fit_to_fork:
        child.serve(connection)
    connection.close()
    serve_forks(requests)


_shared: ContextVar[dict[str, Spares] | None] = ContextVar("shared_spares", default=None)


@contextlib.contextmanager
def sharing_spares() -> Iterator[None]:
    """The runs inside share their spares. When the outermost such block ends, none is left to hold GPU memory."""
    if _shared.get() is not None:
        yield
        return
    by_device: dict[str, Spares] = {}
    token = _shared.set(by_device)
    try:
        yield
    finally:
        _shared.reset(token)
        for spares in by_device.values():
            spares.close()


@contextlib.contextmanager
def keeping_spares() -> Iterator[None]:
    """As `sharing_spares`, but they stay for the next such block, until this process ends."""
    token = _shared.set(_kept_spares(os.getpid()))
    try:
        yield
    finally:
        _shared.reset(token)


@functools.cache
def _kept_spares(owner: int) -> dict[str, Spares]:
    by_device: dict[str, Spares] = {}

    @atexit.register
    def close() -> None:
        for spares in by_device.values() if os.getpid() == owner else ():
            spares.kill()

    return by_device


def shared_spares(imports: Sequence[Import], device: str, deadline: Deadline, cores: int) -> Spares:
    """The first subject's imports are the ones done ahead. Later subjects in the same block mostly have the same."""
    by_device = _shared.get()
    assert by_device is not None, "outside sharing_spares()"
    if device not in by_device:
        by_device[device] = Spares(imports, device, deadline, cores)
    by_device[device].deadline = deadline
    return by_device[device]


def discard_spares(device: str) -> None:
    """For spares whose imports fail."""
    if spares := (_shared.get() or {}).pop(device, None):
        spares.close()
