"""The parent's handle on the process that runs the op."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from opcheck.compat import compiler_settings_kept, preload
from opcheck.spec import Spec

LOAD_SECONDS = 300.0


@dataclass(frozen=True)
class Subject:
    """What a worker holds."""

    spec: Spec
    device: str


class Died(Exception):
    """The worker crashed or hung. It has been ended, and the next request starts another."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Worker:
    """Runs requests in the caller's own process, for ops that no other process can reach."""

    isolated = False

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def stream(self, function: Callable[..., Iterator[Any]], *args: Any, timeout: float) -> Iterator[Any]:
        """What `function(subject, *args)` yields. `timeout` is for each item."""
        with _caller_undisturbed(self.subject.device):
            items = list(function(self.subject, *args))
        return iter(items)

    def another(self) -> Worker:
        return self

    def start(self) -> None:
        pass

    def close(self) -> None:
        pass


class ForkedWorker(Worker):
    """Runs requests in a fork of the caller, which has every op that the caller has, closures and notebooks too."""

    isolated = True

    def __init__(self, subject: Subject, load: Callable[[], Subject] | None = None) -> None:
        super().__init__(subject)
        self.load = load or (lambda: subject)
        self._pid: int | None = None

    def another(self) -> Worker:
        return type(self)(self.subject, self.load)

    def stream(self, function: Callable[..., Iterator[Any]], *args: Any, timeout: float) -> Iterator[Any]:
        if not self._pid:
            self.start()
        yield from self._answers((function, args), timeout)

    def _answers(self, request: Any, timeout: float) -> Iterator[Any]:
        finished = False
        try:
            self._connection.send(request)
            while self._connection.poll(timeout):
                tag, value = self._connection.recv()
                if tag == "error":
                    raise RuntimeError(f"opcheck's worker failed:\n{value}")
                if finished := tag == "done":
                    return
                yield value
            raise Died("hang", f"hangs: no answer in {timeout:g} seconds")
        except (EOFError, ConnectionError):
            raise Died("crash", self._last_words()) from None
        finally:
            if not finished:
                self.close()

    def start(self) -> None:
        """Loading the op has a limit of its own, so that a slow import is not taken for a hang."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._pid = self._fork(theirs)
        list(self._answers((_ready, ()), LOAD_SECONDS))

    def _fork(self, connection: Any) -> int:
        from opcheck.isolation.child import serve

        preload(compiler=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about forking with threads; the child uses none of them
            pid = os.fork()
        if not pid:
            self._connection.close()
            serve(connection, self._log.fileno(), self.load)
        return pid

    def _wait(self, pid: int) -> int:
        return os.waitpid(pid, 0)[1]

    def _end(self) -> int:
        """Kill the worker with its process group, and return its exit code."""
        pid, self._pid = self._pid, None
        assert pid is not None
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
        self._connection.close()
        with contextlib.suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(self._wait(pid))
        return 0

    def _last_words(self) -> str:
        code = self._end()
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 20_000, 0))
            printed, _, stack = log.read().decode(errors="replace").partition("Fatal Python error")
        frames = [line.strip() for line in stack.splitlines() if line.lstrip().startswith("File ")]
        place = next(
            (f", at {frame[5:]}" for frame in frames if "/torch/" not in frame and "/ctypes/" not in frame), ""
        )
        ending = (
            f"kills its process with {signal.Signals(-code).name}"
            if code < 0
            else f"ends its process with status {code}"
        )
        return "\n".join([ending + place, *printed.strip().splitlines()[-2:]])[:800]

    def close(self) -> None:
        if self._pid:
            self._end()
            self._log.close()


class TemplateWorker(ForkedWorker):
    """Runs requests in a fork of a clean template process. `load` is pickled, and finds the op again there."""

    def _fork(self, connection: Any) -> int:
        from opcheck.isolation.template import template

        return template(os.getpid()).fork(connection, self._log.fileno(), self.load)

    def _wait(self, pid: int) -> int:
        from opcheck.isolation.template import template

        return template(os.getpid()).wait(pid)


def _ready(subject: Subject) -> Iterator[None]:
    torch.zeros(1, device=subject.device)  # this creates a GPU's context
    yield None


@contextlib.contextmanager
def _caller_undisturbed(device: str) -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    frozen = gc.get_freeze_count()
    gpus = [torch.device(device)] if device.startswith("cuda") else []
    with (
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
        compiler_settings_kept(),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            if not frozen:
                gc.unfreeze()
            random.setstate(states[0])
            numpy.random.set_state(states[1])
