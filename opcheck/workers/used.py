"""Workers that one run has finished with, for the next run of the same op to explore in.

Each new worker costs a CUDA context, and the driver makes and ends those one at a time for the whole machine. Inference
and the survey give no verdict, so they need no fresh process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from opcheck.workers.process import Process

_used: ContextVar[list[Process] | None] = ContextVar("used_workers", default=None)


@contextlib.contextmanager
def reusing_workers() -> Iterator[None]:
    """For runs of one op on one device."""
    token = _used.set(used := list[Process]())
    try:
        yield
    finally:
        _used.reset(token)
        for process in used:
            process.kill()


def offer(process: Process) -> bool:
    """Returns whether it is kept."""
    if (used := _used.get()) is not None:
        used.append(process)
    return used is not None


def take() -> Process | None:
    return used.pop() if (used := _used.get()) else None
