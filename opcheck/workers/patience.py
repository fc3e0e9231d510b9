"""The tolerance rule may run a slow reference a hundred times for one check. That is no hang of the op.

Nor is it worth a user's wait on a drawn call, where a size may have met a reference that is quadratic in it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from opcheck.model.endings import TooLarge
from opcheck.trial import usage
from opcheck.trial.trial import reference_listeners
from opcheck.workers import child
from opcheck.workers.messages import MoreTime

MOST_SECONDS = 120  # of one task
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

    with _before_the_reference(restart_the_timeout):
        yield


def reference_limited_to(seconds: float) -> contextlib.AbstractContextManager[None]:
    """For all its runs in this task together."""

    def require_time_left() -> None:
        if usage.seconds_in("reference") > seconds:
            raise TooLarge("the reference is too slow at this size")

    return _before_the_reference(require_time_left)


@contextlib.contextmanager
def _before_the_reference(listener: Callable[[], None]) -> Iterator[None]:
    reference_listeners.append(listener)
    try:
        yield
    finally:
        reference_listeners.remove(listener)
