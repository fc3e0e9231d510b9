"""What the trials of one task have run, and how long a call took. The worker reports this with its answers."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from opcheck.model.coverage import Paths
from opcheck.trial.tracing import Trace

TIMED_CALLS = 3  # the first may build a kernel, and so may the second, which has other strides


@dataclass
class Usage:
    paths: Paths = field(default_factory=Paths)
    # For the op and for the reference, the quickest calls so far.
    quickest: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    total: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # their seconds in all
    latest: str = ""  # which of the two began last
    on_judging: Callable[[bool], None] | None = None  # told when the tolerance rule begins and ends

    @property
    def seconds(self) -> float:
        """Of one call of each. A single call says nothing, since it may have built a kernel."""
        return sum(times[0] for times in self.quickest.values() if len(times) > 1)


_current = Usage()


def begin(on_judging: Callable[[bool], None] | None = None) -> Usage:
    """The account that the trials from now on add to."""
    global _current
    _current = Usage(on_judging=on_judging)
    return _current


def begins(who: str) -> None:
    _current.latest = who


@contextlib.contextmanager
def timed(who: str) -> Iterator[None]:
    begins(who)
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    _current.quickest[who] = sorted([*_current.quickest[who], seconds])[:TIMED_CALLS]
    _current.total[who] += seconds


@contextlib.contextmanager
def judging() -> Iterator[None]:
    tell = _current.on_judging or (lambda _: None)
    tell(True)
    try:
        yield
    finally:
        tell(False)


def reference_ran_last() -> bool:
    return _current.latest == "reference"


def seconds_in(who: str) -> float:
    return _current.total[who]


def is_always_slower_than(who: str, seconds: float) -> bool:
    times = _current.quickest[who]
    return len(times) == TIMED_CALLS and times[0] > seconds


@contextlib.contextmanager
def traced() -> Iterator[None]:
    """A backward stays in this thread meanwhile, since no other is traced."""
    trace = Trace()
    try:
        with torch.autograd.set_multithreading_enabled(False), trace.recording():
            yield
    finally:
        _current.paths.merge(trace.paths())


def add(paths: Paths) -> None:
    _current.paths.merge(paths)
