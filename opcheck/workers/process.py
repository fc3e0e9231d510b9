"""The parent's handle on one child process: its answers, its output, its memory and its end."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import sendfds
from pathlib import Path
from typing import Any, Protocol

import psutil

from opcheck.model.kinds import Fatal
from opcheck.workers.device import start_device
from opcheck.workers.limits import BUILD_SECONDS, NEVER, Deadline, Died, Limits, SlowBuild, TooLargeToJudge
from opcheck.workers.messages import Answer, Building, Done, Error, Judging, Message, MoreTime, WaitsForAThread
from opcheck.workers.subject import Host

POLL_SECONDS = 0.05  # an op fills memory at a few GB a second, so it gets about 0.2 GB past its limit
LOOKS = 10  # for a compiler, which may be waiting for the disk at any one moment
KEPT_OUTPUT = 20_000  # bytes; enough for Python's stack after a crash, and the lines before it
_NOT_THE_OPS = "/torch/", "/triton/", "/ctypes/", f"{Path(__file__).parents[1]}/", "/threading.py", "/functools.py"
LOADING = Limits(seconds=300)  # a slow import must not be taken for a hang


class WorkerError(RuntimeError):
    """A task raised. The op's own errors are answers, so this is no verdict on the op."""


class MissingThread(Exception):
    """The op waits for a thread that its worker does not have."""


class ChildHandle(Protocol):
    """The means to end a child, which need not be a child of this process."""

    def kill(self) -> None: ...

    def exit_code(self) -> int:
        """Waits until the child is gone."""


class Others(Protocol):
    """Children that work while the parent waits for another."""

    def tend(self) -> list[Connection]:
        """Give more work to those that have finished. Returns the connections on which the rest will answer."""


class Process:
    def __init__(self, launch: Callable[[Connection, int], ChildHandle], deadline: Deadline) -> None:
        """`launch` starts the child, with its end of the connection and the descriptor that it is to print to."""
        self.deadline = deadline
        self.alive = True
        self.connection, their_connection = multiprocessing.Pipe()
        # A pipe and not a file, so that an op that prints without end cannot fill the disk.
        self._output, their_output = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._output.fileno(), False)
        self._printed = b""
        self._inbox: deque[Message] = deque()  # what `has_finished` has read
        self._build_ends = NEVER  # of a build that the last of those has begun
        self._meter: psutil.Process | None = None
        self._memory_at_start = 0
        self._memory_limit = math.inf
        self._took_too_much = False
        with their_connection, their_output:
            self._handle = launch(their_connection, their_output.fileno())

    def send(self, request: Any, limits: Limits = LOADING) -> None:
        self._memory_limit = limits.memory
        with contextlib.suppress(ConnectionError):  # `answers` will find that the child is dead
            self.connection.send(request)

    def send_descriptor(self, descriptor: int) -> None:
        with contextlib.suppress(ConnectionError), socket.socket(fileno=os.dup(self.connection.fileno())) as end:
            end.setblocking(True)  # with a default timeout, the new socket object has just changed that
            sendfds(end, [descriptor])

    def answers(self, limits: Limits = LOADING, others: Others | None = None) -> Iterator[Any]:
        """What the oldest unanswered task yields. Unless all of it is read, the child is ended."""
        done = False
        seconds, is_building, is_judging = limits.seconds, False, False
        try:
            while not done:
                message = self._next_message(seconds, limits.ends, others, is_building)
                seconds, is_building = limits.seconds, isinstance(message, Building)
                match message:
                    case Answer(value):
                        yield value
                    case Judging(is_on=is_on):
                        is_judging = is_on
                    case Building(more):
                        seconds = more
                    case MoreTime(more):
                        seconds = max(seconds, more)
                    case Done():
                        done = True
                    case WaitsForAThread():
                        raise MissingThread
                    case Error(traceback):
                        raise WorkerError(f"opcheck's worker failed:\n{traceback}")
        except SlowBuild:
            raise
        except Died as death:
            if death.kind != Fatal.CRASH and (is_building or is_judging):
                raise TooLargeToJudge(death.kind) from None
            raise
        finally:
            if not done:
                self.kill()

    def ask(self, request: Any) -> list[Any]:
        self.send(request)
        return list(self.answers())

    def has_finished(self) -> bool:
        """Whether `answers` would not have to wait."""
        self._read_output()
        try:
            while self.connection.poll():
                self._inbox.append(message := self.connection.recv())
                self._build_ends = Deadline.after(message.seconds if isinstance(message, Building) else None)
        except (EOFError, OSError):
            return True
        if self._inbox and self._build_ends.passed:  # nobody may be waiting for it, while it keeps the GPU's memory
            return True
        return any(not isinstance(message, Answer | MoreTime) for message in self._inbox)

    def get_ready(self) -> None:
        """Start the subject's device. From here on, the child's growth counts against its limit."""
        [pid] = self.ask(_start_device)
        self._meter = psutil.Process(pid)
        self._memory_at_start = self._meter.memory_info().rss
        _watched.add(self)

    def kill(self) -> None:
        """It does not wait, since a process takes a while to let go of a GPU."""
        if self.alive:
            self.alive = False
            _watched.discard(self)
            self._handle.kill()
            self._read_output()
            self.connection.close()
            self._output.close()

    def join(self) -> int:
        self.kill()
        return self._handle.exit_code()

    def _next_message(self, seconds: float, ends: Deadline, others: Others | None, is_building: bool) -> Message:
        if self._inbox:
            return self._inbox.popleft()
        timeout, last_timeout = Deadline.after(seconds), Deadline.after(BUILD_SECONDS)
        timeout, self._build_ends = min(timeout, self._build_ends), NEVER
        while True:
            self.deadline.enforce()
            _stop_runaways()
            theirs = others.tend() if others else []
            ready = wait([self.connection, self._output, *theirs], min(POLL_SECONDS, seconds))
            if self.connection in ready:
                try:
                    return self.connection.recv()
                except (EOFError, OSError):
                    raise self._death() from None
            self._read_output()
            if timeout.passed and is_building:
                raise SlowBuild(seconds)
            if timeout.passed and not last_timeout.passed and self._has_a_compiler_running():
                timeout = Deadline.after(seconds)
            if timeout.passed or ends.passed:
                raise Died(Fatal.HANG, f"hangs: no answer in {seconds:g} seconds")

    def _has_a_compiler_running(self) -> bool:
        """An op that builds an extension waits for another program, which is no hang."""
        for _ in range(LOOKS if self._meter else 0):
            assert self._meter is not None
            with contextlib.suppress(psutil.Error):  # one has just ended
                if not (children := self._meter.children(recursive=True)):
                    return False
                if any(each.status() == psutil.STATUS_RUNNING and each.exe() != self._meter.exe() for each in children):
                    return True
            time.sleep(POLL_SECONDS)
        return False

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._printed = (self._printed + os.read(self._output.fileno(), 2**20))[-KEPT_OUTPUT:]

    def _death(self) -> Died:
        code = self.join()
        if self._took_too_much:
            return Died(Fatal.OUT_OF_MEMORY, f"takes more than {self._memory_limit / 2**30:.2g} GiB of memory")
        return Died(Fatal.CRASH, _describe_crash(code, self._printed.decode(errors="replace")))

    def _stop_if_too_large(self) -> None:
        assert self._meter is not None
        with contextlib.suppress(psutil.Error):  # it has just died
            if self._meter.memory_info().rss - self._memory_at_start > self._memory_limit:
                self._took_too_much = True
                self._handle.kill()


# While the parent waits for one child, the others may be running cases too.
_watched: weakref.WeakSet[Process] = weakref.WeakSet()
_next_look = Deadline(0)
os.register_at_fork(after_in_child=_watched.clear)


def _stop_runaways() -> None:
    global _next_look
    if _next_look.passed:
        _next_look = Deadline.after(POLL_SECONDS)
        for process in list(_watched):
            process._stop_if_too_large()


def _start_device(subject: Host) -> Iterator[int]:
    start_device(subject.device)
    yield os.getpid()


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # the second is for a child that has yet to make its group
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _describe_crash(exit_code: int, output: str) -> str:
    printed, _, stack = output.partition("Fatal Python error")  # which begins faulthandler's report
    if exit_code < 0:
        ending = f"kills its process with {signal.Signals(-exit_code).name}"
    else:
        ending = f"ends its process with status {exit_code}"
    for line in map(str.strip, stack.splitlines()):
        if line.startswith("File ") and not any(folder in line for folder in _NOT_THE_OPS):
            ending += f", at {line.removeprefix('File ')}"
            break
    return "\n".join([ending, *printed.strip().splitlines()[-2:]])[:800]
