"""A template is a clean process that only forks. Its children start with its imports, and can still use a GPU.

A request is three descriptors: the child's connection, its output, and a lifeline. When the owner closes that, or
dies, the template kills the child and writes its exit code there. There are no replies to get out of step with.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import importlib
import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

import torch

from opcheck.compat import counting_gpus_as, preload
from opcheck.compat.triton import preloading_triton
from opcheck.workers import child
from opcheck.workers.fork import LEAVE_CUDA_ALONE
from opcheck.workers.limits import Deadline
from opcheck.workers.process import Process, kill_group

# A killed process is gone within a second, even with a GPU. Longer means that the template has yet to fork it.
EXIT_SECONDS = 5.0
REAP_SECONDS = 0.005
TASKS = "opcheck.infer"  # with all that it imports, this has what workers are asked to run


class Template:
    """The owner's end."""

    def __init__(self) -> None:
        self._requests, self.their_end = _socket_pair()

    def fork(self, deadline: Deadline) -> Process:
        """A child whose first request is a function. It calls that with its connection, and never returns."""

        def launch(connection: Connection, output: int) -> _Handle:
            ours, theirs = _socket_pair()
            with theirs, contextlib.suppress(ConnectionError):  # a dead template shows as a dead child
                socket.send_fds(self._requests, [b"."], [connection.fileno(), output, theirs.fileno()])
            return _Handle(ours)

        return Process(launch, deadline)

    def close(self) -> None:
        self._requests.close()


class _Handle:
    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.code: int | None = None

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.end.shutdown(socket.SHUT_WR)

    def exit_code(self) -> int:
        if self.code is None:
            self.code = 0
            self.end.settimeout(EXIT_SECONDS)
            with self.end, contextlib.suppress(OSError):
                self.code = int(self.end.recv(16) or 0)
        return self.code


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever default timeout the caller has set
    return pair


@functools.cache
def base_template(owner: int) -> Template:
    """The template with torch alone, one for each process id. It takes seconds to start, so it stays until exit."""
    template = Template()
    root, descriptor = str(Path(__file__).parents[2]), template.their_end.fileno()
    prepare = f"import gc, sys; gc.disable(); sys.path.insert(0, {root!r})"
    start = f"{prepare}; from {__name__} import main; main({descriptor}, {torch.cuda.device_count()})"
    with template.their_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            env=os.environ | LEAVE_CUDA_ALONE,
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @atexit.register
    def stop() -> None:
        process.kill()
        process.wait()
        template.close()

    return template


def main(descriptor: int, gpus: int) -> NoReturn:
    with preloading_triton(has_gpu=gpus > 0), counting_gpus_as(gpus):
        preload(compiler=False)
        importlib.import_module(TASKS)
    gc.enable()  # it was off for the imports
    serve_forks(descriptor)


def serve_forks(descriptor: int) -> NoReturn:
    requests = socket.socket(fileno=descriptor)
    requests.setblocking(True)
    gc.freeze()
    running: dict[int, int] = {}  # the pid on each lifeline
    dying: dict[int, int] = {}
    while True:
        for ready in wait([descriptor, *running], REAP_SECONDS if dying else None):
            if ready != descriptor:
                assert isinstance(ready, int)
                dying[ready] = running.pop(ready)
                kill_group(dying[ready])
                continue
            received = socket.recv_fds(requests, 1, 3)[1]
            if not received:  # the owner has gone
                for pid in running.values():
                    kill_group(pid)
                os._exit(0)
            connection, output, lifeline = received
            running[lifeline] = _fork(connection, output, unneeded=[descriptor, lifeline, *running, *dying])
        dying = {lifeline: pid for lifeline, pid in dying.items() if not _reap(lifeline, pid)}


def _fork(connection: int, output: int, unneeded: list[int]) -> int:
    if pid := os.fork():
        os.close(connection)
        os.close(output)
        return pid
    try:
        for descriptor in unneeded:
            os.close(descriptor)
        os.set_inheritable(connection, False)  # or a program that the op starts would hide the worker's death
        child.detach(output)
        own = Connection(connection)
        own.recv()(own)
    finally:
        os._exit(1)


def _reap(lifeline: int, pid: int) -> bool:
    ended, status = os.waitpid(pid, os.WNOHANG)
    if ended:
        with contextlib.suppress(OSError):
            os.write(lifeline, str(os.waitstatus_to_exitcode(status)).encode())
        os.close(lifeline)
    return bool(ended)
