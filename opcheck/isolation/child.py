"""The side of a worker that runs the op."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

_PR_SET_PDEATHSIG, _M_PERTURB = 1, -6
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}


def serve(connection: Connection, log: int, load: Callable[[], Any]) -> NoReturn:
    """Take over a newly forked process. Each request is a generator function, called with what `load` returns."""
    try:
        _detach(log)
        # A new thread has none of the forking thread's state: no grad or autocast mode, and no OpenMP team, whose
        # threads did not survive the fork and would be waited for forever.
        threading.stack_size(256 * 2**20)
        # A signal that the op sends to its process must stop the op's own thread, or a later call would get the blame.
        signal.pthread_sigmask(signal.SIG_BLOCK, _CRASHES)
        thread = threading.Thread(target=_answer, args=(connection, load))
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _detach(log: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which then ends this group with any compilers in it
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if hasattr(libc, "mallopt"):
            # New memory then holds 0x47 in every byte, so that a read of it fails the same way each time.
            libc.mallopt(_M_PERTURB, 0xFF ^ 0x47)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.set_wakeup_fd(-1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # The old streams may hold the parent's unflushed text, so they must never be flushed or collected here.
    _inherited.extend((sys.stdout, sys.stderr))
    sys.stdout = sys.stderr = open(log, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(sys.stderr, all_threads=False)
    warnings.simplefilter("ignore")
    logging.disable()  # an inherited handler that keeps its records, as pytest's does, would look like a leak
    gc.freeze()  # scanning what was inherited would copy its pages


_inherited: list[Any] = []


def _answer(connection: Connection, load: Callable[[], Any]) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _CRASHES)
    torch.set_num_threads(1)
    subject = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args = connection.recv()
            try:
                subject = subject or load()
                for item in function(subject, *args):
                    connection.send(("item", item))
                connection.send(("done", None))
            except BaseException:
                connection.send(("error", traceback.format_exc()))
