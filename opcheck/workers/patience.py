"""The tolerance rule may run a slow reference a hundred times for one check. That is no hang of the op.

Nor is it worth a user's wait on a drawn call, where a size may have met a reference or an op that loops over it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from opcheck.model.endings import TooLarge
from opcheck.trial import usage
from opcheck.trial.trial import op_listeners, reference_listeners
from opcheck.workers import child
from opcheck.workers.messages import MoreTime

MOST_SECONDS = 120  # of one task
MOST_CALLS = 20  # of the op, that the checks of one drawn call make
SECONDS_BETWEEN_MESSAGES = 0.2


@contextlib.contextmanager
def patience_with_the_reference() -> Iterator[None]:
    """In a worker: the timeout starts again whenever the reference is run."""
    start = last = time.monotonic()

    def restart_the_timeout() -> None:
        nonlocal last
        if last + SECONDS_BETWEEN_MESSAGES < (now := time.monotonic()) < start + MOST_SECONDS:
            last = now
            child.tell(MoreTime(0))

    with _listening(reference_listeners, restart_the_timeout):
        yield


def reference_limited_to(seconds: float) -> contextlib.AbstractContextManager[None]:
    """For all its runs in this task together."""

    def require_time_left() -> None:
        if usage.seconds_in("reference") > seconds:
            raise TooLarge("the reference is too slow at this size")

    return _listening(reference_listeners, require_time_left)


def op_limited_to(seconds: float) -> contextlib.AbstractContextManager[None]:
    """The sum of its calls may hold builds, so the quickest of them must be slow too."""

    def require_a_quick_op() -> None:
        if usage.seconds_in("op") > seconds and usage.is_always_slower_than("op", seconds / MOST_CALLS):
            raise TooLarge("the op is too slow at this size")

    return _listening(op_listeners, require_a_quick_op)


@contextlib.contextmanager
def _listening(listeners: list[Callable[[], None]], listener: Callable[[], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
