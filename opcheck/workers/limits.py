"""How much time and memory the op may take, and how long the whole run may."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import psutil

from opcheck.model.kinds import Fatal

# Inductor and torch's OpInfo database each take about 1 GiB, which must never look like a runaway op.
LEAST_MEMORY = 2 * 2**30
BUILD_SECONDS = 600.0  # a cold C++ or Triton build can take minutes on a busy machine


@dataclass(frozen=True, order=True)
class Deadline:
    at: float = math.inf  # by `time.monotonic`

    @classmethod
    def after(cls, seconds: float | None) -> Deadline:
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self.at

    def later(self, seconds: float) -> Deadline:
        return Deadline(self.at + seconds)

    def share(self, fraction: float) -> Deadline:
        """An earlier deadline, after this fraction of the time that is left."""
        return Deadline.after((self.at - time.monotonic()) * fraction)

    def enforce(self) -> None:
        if self.passed:
            raise OutOfTime


NEVER = Deadline()


@dataclass(frozen=True)
class Limits:
    seconds: float  # for each answer
    memory: float = math.inf  # the bytes by which a worker may grow
    ends: Deadline = NEVER  # for all answers together


def memory_for_each(jobs: int) -> int:
    """The workers that run cases, and one more that works on a failure, may take half of the machine's memory."""
    return max(psutil.virtual_memory().total // 2 // (jobs + 1), LEAST_MEMORY)


class Died(Exception):
    """The worker crashed, or was stopped at a limit. The next task starts another."""

    def __init__(self, kind: Fatal, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class SlowBuild(Died):
    """The worker was stopped while it compiled a kernel or a graph."""

    def __init__(self, seconds: float) -> None:
        super().__init__(Fatal.HANG, f"a kernel that takes over {seconds:g} s to build")
        self.seconds = seconds


class TooLargeToJudge(Died):
    """The worker passed a limit while a compiler or the tolerance rule was at work."""

    def __init__(self, kind: Fatal) -> None:
        super().__init__(kind, f"checking it takes too much {'time' if kind == Fatal.HANG else 'memory'} at this size")


class OutOfTime(BaseException):
    """The time budget is spent. Like Ctrl-C, it passes through every handler that is meant for the op's errors."""
