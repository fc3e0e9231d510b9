"""What a worker holds, and what it can be asked to do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opcheck.checks.base import Check
from opcheck.checks.registry import BUILT_IN
from opcheck.model.spec import Spec


@dataclass(frozen=True)
class Subject:
    spec: Spec
    device: str
    checks: tuple[Check, ...] = ()  # those of the run; the built-in ones need not be listed

    def check(self, name: str) -> Check:
        return BUILT_IN.get(name) or next(check for check in self.checks if check.name == name)


@dataclass(frozen=True)
class MoreTime:
    """A task yields this before work that is slow through no fault of the op. It holds until the next answer."""

    seconds: float


# A generator function that can be pickled. It runs in the worker, and what it yields are its answers.
Task = Callable[[Subject], Iterator[Any]]
