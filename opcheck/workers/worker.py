"""Workers for one subject: choosing how their processes are made, and replacing one that has died."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import Any, Self

from opcheck.errors import UsageError
from opcheck.model.raised import lines_of
from opcheck.source import lookup
from opcheck.source.namespace import Unreachable
from opcheck.workers import pickling, used
from opcheck.workers.builds import Ledger
from opcheck.workers.clean import CleanWorkers, give_subject
from opcheck.workers.fork import (
    accelerator_started,
    fork_worker,
    has_accelerator,
    has_autograd_threads,
    preload_for_forks,
)
from opcheck.workers.in_process import InProcess, with_own_modules
from opcheck.workers.limits import Deadline, Died, Limits
from opcheck.workers.process import MissingThread, Others, Process, WorkerError
from opcheck.workers.spares import Spares, sharing_spares
from opcheck.workers.subject import Host, Task

Launcher = Callable[[], Process | InProcess]


class Isolation(StrEnum):
    AUTO = "auto"
    FORK = "fork"
    TEMPLATE = "template"
    NONE = "none"


class Workers:
    """A context manager that hands out workers, and ends them all when it exits."""

    def __init__(
        self, subject: Host, isolation: Isolation, deadline: Deadline, jobs: int, cores: int, compiler: bool
    ) -> None:
        """`cores` is this run's share of the machine."""
        if pickling.importing:
            raise UsageError("a module runs opcheck as it is imported; put that under if __name__ == '__main__'")
        self.subject, self.deadline, self.compiler = subject, deadline, compiler
        self.jobs, self.cores = jobs, cores
        self.notes: list[str] = []  # for the report
        self.ledger = Ledger()
        self.pool: Others | None = None  # it is kept busy while any of these workers is waited for
        self._ways = self._ways_to_isolate(isolation)
        self._obstacle = "isolation is off"  # why the last way did not work
        self._fork: Launcher = functools.partial(fork_worker, subject, deadline)
        self._launch: Launcher | None = None
        self._started: list[Process | InProcess] = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(sharing_spares())
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            for process in self._started:
                process.kill()

    def new(self) -> Worker:
        """A worker that has run nothing. Its process starts with its first task."""
        return Worker(self)

    def prepare(self, count: int) -> None:
        """Have so many at hand soon."""
        if spares := self._spares:
            spares.reserve(count + 1)

    def prepare_for_a_search(self, jobs: int, imports: Sequence[str]) -> None:
        """For one that follows these workers' own tasks. The spares that start from now on do these imports too."""
        if spares := self._spares:
            spares.imports = [*dict.fromkeys([*spares.imports, *map(pickling.Import, imports)])]
            spares.reserve_for(jobs)

    def at_hand(self, most: int) -> list[Worker]:
        """Workers for which nobody has to wait. Those that have explored come first."""
        if not (spares := self._spares):
            return [self.new() for _ in range(most)]
        found = [*itertools.islice(iter(self._used, None), most)]
        return found + [Worker(self, self.start_process()) for _ in range(min(spares.to_spare, most - len(found)))]

    @property
    def _spares(self) -> Spares | None:
        """There are none where a worker is a fork of the caller, which takes no time."""
        return self._launch.spares if isinstance(self._launch, CleanWorkers) else None

    def for_exploring(self) -> Worker:
        """A worker whose answers are no verdict. It may have served an earlier run of the op."""
        return self._used() or self.new()

    def _used(self) -> Worker | None:
        if not (process := used.take()):
            return None
        process.deadline = self.deadline
        self._started.append(process)
        try:
            give_subject(process, self.subject)
        except (Unreachable, Died, WorkerError):
            process.kill()
            return None
        return Worker(self, process, has_explored=True)

    def hand_on(self, process: Process | InProcess) -> None:
        """A fork costs next to nothing, and is not kept."""
        if isinstance(process, Process) and process.alive and self._launch is not self._fork and used.offer(process):
            self._started.remove(process)
        else:
            process.kill()

    def start_process(self) -> Process | InProcess:
        if self._launch is None:
            return self._start_first()
        try:
            return self._started_by(self._launch)
        except (Died, WorkerError) as error:
            raise UsageError(f"cannot start another process for the op: {_last_line(error)}") from None

    def stop_forking(self) -> None:
        """Go on to the next way. The workers that there are follow as each meets the missing thread."""
        if self._launch is self._fork:
            self._launch = None
            self._obstacle = "it waits for one of the caller's threads"

    def _ways_to_isolate(self, isolation: Isolation) -> Iterator[Callable[[], Launcher]]:
        """The best first. It is lazy, so each condition is tested only once the ways before it have failed."""
        if isolation is Isolation.NONE:
            return
        fork_first = isolation is Isolation.FORK or (isolation is Isolation.AUTO and not has_accelerator())
        if fork_first:
            yield self._forker
        clean = functools.partial(CleanWorkers, self.subject, self.jobs, self.cores, self.deadline, self.compiler)
        yield clean
        if lookup.is_under_main_guard():
            yield functools.partial(clean, import_script=True)
        if not fork_first and not accelerator_started():
            yield self._forker

    def _forker(self) -> Launcher:
        preload_for_forks(self.compiler)
        if has_autograd_threads():
            raise WorkerError("a fork could run no backward, since autograd has started its threads here")
        return self._fork

    def _start_first(self) -> Process | InProcess:
        for way in self._ways:
            try:
                launch = way()
                process = self._started_by(launch)
            except Unreachable as error:
                self._obstacle = f"no other process can be given {error}"
            except (Died, WorkerError) as error:
                self._obstacle = f"loading it in another process failed ({_last_line(error)})"
            else:
                self._launch = launch
                return process
        self.notes.append(f"The op ran in this process, where a crash or a hang would end the run: {self._obstacle}.")
        self._launch = functools.partial(InProcess, with_own_modules(self.subject), self.deadline)
        return self._launch()

    def _started_by(self, launch: Launcher) -> Process | InProcess:
        start, process = time.monotonic(), launch()
        self._started = [*(other for other in self._started if other.alive), process]
        process.get_ready()
        logging.getLogger("opcheck").debug("a worker starts: %.2f s", time.monotonic() - start)
        return process


class Worker:
    """Runs one task at a time. When its process has died, the next task starts another."""

    def __init__(
        self, workers: Workers, process: Process | InProcess | None = None, has_explored: bool = False
    ) -> None:
        self._workers = workers
        self._process = process
        self.has_explored = has_explored  # its process has run calls that no search has drawn

    @property
    def has_ended(self) -> bool:
        return self._process is not None and not self._process.alive

    def start(self) -> Process | InProcess:
        if self._process is None or not self._process.alive:
            self._process = self._workers.start_process()
        return self._process

    def send(self, task: Task, limits: Limits) -> None:
        """Begin a task, so that it runs while the caller does something else."""
        self._task = task
        self.start().send(task, limits)

    def has_finished(self) -> bool:
        assert self._process is not None
        return self._process.has_finished()

    @property
    def connections(self) -> list[Connection]:
        return [self._process.connection] if isinstance(self._process, Process) and self._process.alive else []

    def receive(self, limits: Limits) -> Iterator[Any]:
        """The answers of that task. Raises `Died` where they end early."""
        assert self._process is not None
        received = 0
        try:
            for answer in self._process.answers(limits, self._workers.pool):
                received += 1
                yield answer
        except MissingThread:
            self._workers.stop_forking()
            yield from itertools.islice(self.run(self._task, limits), received, None)

    def run(self, task: Task, limits: Limits) -> Iterator[Any]:
        self.send(task, limits)
        return self.receive(limits)

    def retire(self) -> None:
        """As `close`, for one that has answered its last task."""
        if self._process is not None:
            self._workers.hand_on(self._process)
            self._process = None

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()


def _last_line(error: Exception) -> str:
    return lines_of(error)[-1]
