"""The side of a worker that runs the op."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from opcheck.workers.messages import Answer, Done, Error, Message, MoreTime, WaitsForAThread
from opcheck.workers.subject import Host

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -2, -3, -6  # from <malloc.h>
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
_STACK_BYTES = 256 * 2**20  # Dynamo and Inductor recurse deeply
_WATCH_SECONDS = 0.2

serving = False  # whether this process is a worker
_libc = ctypes.CDLL(None)
_inherited_streams: list[Any] = []
_parent: Connection | None = None
_sending = threading.Lock()
_idle_work: Iterator[object] = iter(())


def detach(output: int) -> None:
    """Cut a newly forked process off from its parent's terminal, signals and streams. It prints to `output`."""
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which then ends this group with any compilers in it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # The old streams may hold the parent's unflushed text, so they must never be flushed or collected here.
    _inherited_streams.extend((sys.stdout, sys.stderr))
    sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(sys.stderr, all_threads=False)
    warnings.simplefilter("ignore")
    gc.freeze()  # scanning what was inherited would copy its pages


def die_with_parent() -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(connection: Connection, subject: Host | None = None, lost_threads: bool = False) -> NoReturn:
    """Run tasks until the connection closes. `lost_threads` says that the parent had more threads than one."""
    global serving, _parent
    serving, _parent = True, connection
    try:
        _prepare_for_the_op()
        # A new thread has none of the forking thread's state: no grad or autocast mode, and no OpenMP team, whose
        # threads did not survive the fork and would be waited for forever.
        threading.stack_size(_STACK_BYTES)
        # A signal that the op sends to its process must stop the op's own thread, or a later call would get the blame.
        signal.pthread_sigmask(signal.SIG_BLOCK, _CRASHES)
        thread = threading.Thread(target=_run_tasks, args=(connection, subject))
        thread.start()
        while thread.is_alive():
            thread.join(_WATCH_SECONDS if lost_threads else None)
            if _waits_for_nobody(thread):
                connection.send(WaitsForAThread())
                break
    finally:
        os._exit(0)


def tell(message: Message) -> None:
    """Send a message from the middle of a task, on any thread."""
    assert _parent is not None
    with _sending:
        _parent.send_bytes(pickle.dumps(message))  # `send` spends longer on setting up its pickler


def do_when_idle(work: Iterator[object]) -> None:
    """Piece by piece, until the next task comes. The rest is left undone."""
    global _idle_work
    _idle_work = work


def _use_the_wait(connection: Connection) -> None:
    with contextlib.suppress(Exception):  # it is only a saving
        while not connection.poll():
            next(_idle_work)
    do_when_idle(iter(()))


def _prepare_for_the_op() -> None:
    logging.disable()  # an inherited handler that keeps its records, as pytest's does, would look like a leak
    with contextlib.suppress(OSError):  # where memory runs out all the same, Linux is to kill this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Checks make and free tensors all the time. Getting their pages from the system anew takes up to half a run.
    for option, mebibytes in (_M_MMAP_THRESHOLD, 32), (_M_TOP_PAD, 16), (_M_TRIM_THRESHOLD, 256):
        _set_malloc(option, mebibytes * 2**20)


def _fill_new_memory(is_on: bool) -> None:
    """With 0x47 in every byte, so that a read of it fails the same way each time."""
    _set_malloc(_M_PERTURB, 0xFF ^ 0x47 if is_on else 0)


def _set_malloc(option: int, value: int) -> None:
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(option, value)


def _waits_for_nobody(thread: threading.Thread) -> bool:
    """Futures, queues and events all wait on a `Condition`, which only another thread can notify."""
    frames = sys._current_frames()
    is_alone = frames.keys() == {thread.ident, threading.get_ident()}
    return is_alone and frames[thread.ident or 0].f_code is threading.Condition.wait.__code__


def _run_tasks(connection: Connection, subject: Host | None) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _CRASHES)
    threading.stack_size(0)  # the op's own threads get the default again
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _use_the_wait(connection)
            _fill_new_memory(False)  # each read of a huge task asks for room for all the rest
            task = connection.recv()
            _fill_new_memory(True)
            try:
                for answer in task(subject):
                    if isinstance(answer, Host):  # a worker from a template gets its subject from a task
                        subject = answer
                    else:
                        tell(answer if isinstance(answer, MoreTime) else Answer(answer))
                connection.send(Done())
            except BaseException:
                connection.send(Error(traceback.format_exc()))
