"""What a worker sends to its parent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Answer:
    """One thing that a task has yielded."""

    value: Any


@dataclass(frozen=True)
class MoreTime:
    """A task sends this before work that is slow through no fault of the op. It holds until the next message."""

    seconds: float


@dataclass(frozen=True)
class Building(MoreTime):
    """Past this time the build is given up, which is no hang of the op."""


@dataclass(frozen=True)
class Judging(MoreTime):
    """While this is on, the memory that the worker takes is the tolerance rule's, and not the op's."""

    is_on: bool


@dataclass(frozen=True)
class Done:
    """The task has ended."""


@dataclass(frozen=True)
class Error:
    """The task raised. The op's own exceptions are answers, so this is a fault of opcheck."""

    traceback: str


@dataclass(frozen=True)
class WaitsForAThread:
    """The op waits for one of the caller's threads, none of which survive a fork."""


Message = Answer | MoreTime | Done | Error | WaitsForAThread
