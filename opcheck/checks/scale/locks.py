"""Processes take turns for the GPU's memory. It is cut into places, and each place is a lock on a file."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

PLACES = 16
POLL_SECONDS = 0.02

# After a device error the memory cannot be freed, so a place that is not given back must last as long as the process.
_held: list[FileLock] = []


def take_places(gpu: str, count: int, seconds: float) -> Callable[[], None]:
    """Wait for so many, or for all. Returns the function that gives them back, or raises `TimeoutError`."""
    ends, taken = time.monotonic() + seconds, list[FileLock]()

    def lock(name: object) -> FileLock:
        return FileLock(Path(tempfile.gettempdir(), f"opcheck-gpu-{gpu}-{name}.lock"), mode=0o666)

    def give_back() -> None:
        for place in taken:
            place.release()
            _held.remove(place)

    # One process gathers at a time. Two could each hold a part of what the other needs.
    with lock("queue").acquire(seconds):
        others = [lock(index) for index in range(PLACES)]
        while others and len(taken) < count:
            try:
                others[0].acquire(blocking=False)
            except Timeout:
                if time.monotonic() > ends:
                    give_back()
                    raise
                others.append(others.pop(0))
                time.sleep(POLL_SECONDS / len(others))
            else:
                taken.append(others.pop(0))
                _held.append(taken[-1])
    return give_back
