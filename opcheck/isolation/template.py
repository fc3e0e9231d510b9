"""A clean process to fork workers from, for callers that may have touched a GPU, which no fork survives."""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from opcheck.compat import preload
from opcheck.isolation.child import serve

# Asking the CUDA runtime whether there is a GPU, as importing Inductor does, would spoil it for every child.
_CLEAN = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class Template:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        root, descriptor = str(Path(__file__).parents[2]), theirs.fileno()
        start = f"import sys; sys.path.insert(0, {root!r}); import {__name__} as t; t.main({descriptor})"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            env=os.environ | _CLEAN,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def fork(self, connection: Connection, log: int, load: Callable[[], Any]) -> int:
        """Start a worker that sees this process's folder, environment, import path and numeric settings."""
        settings = torch.get_default_dtype(), torch.get_deterministic_debug_mode(), _matmul_precision()
        context = os.getcwd(), dict(os.environ), sys.path, settings
        with self._lock:
            self._connection.send(pickle.dumps((context, load)))
            socket.send_fds(self._socket, [b"."], [connection.fileno(), log])
            return self._connection.recv()

    def wait(self, pid: int) -> int:
        with self._lock:
            self._connection.send(pid)
            return self._connection.recv()

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._socket.close()


@functools.cache
def template(owner: int) -> Template:
    """One for each process id: its imports take seconds, so it stays until that process exits."""
    return Template()


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each back end apart
        return "highest"


def main(descriptor: int) -> None:
    control, connection = socket.socket(fileno=descriptor), Connection(os.dup(descriptor))
    preload(compiler=True)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        if isinstance(request, int):
            connection.send(os.waitpid(request, 0)[1])
            continue
        _, (channel, log), _, _ = socket.recv_fds(control, 1, 2)
        if not (pid := os.fork()):
            control.close()
            connection.close()
            serve(Connection(channel), log, functools.partial(_enter, request))
        os.close(channel)
        os.close(log)
        connection.send(pid)


def _enter(request: bytes) -> Any:
    (folder, environment, sys.path[:], (dtype, deterministic, precision)), load = pickle.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment | _CLEAN)
    torch.set_default_dtype(dtype)
    torch.set_deterministic_debug_mode(deterministic)
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = False  # by default cuDNN takes TF32 for some layouts and not for others
    return load()
