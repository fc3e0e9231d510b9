"""The tolerance rule may run a slow reference a hundred times for one check. That is no hang of the op."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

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

    reference_listeners.append(restart_the_timeout)
    try:
        yield
    finally:
        reference_listeners.remove(restart_the_timeout)
