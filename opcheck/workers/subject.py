"""What a worker holds, and what it can be asked to do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opcheck.checks.base import Check
from opcheck.checks.registry import BUILT_IN
from opcheck.model.spec import Spec


@dataclass(frozen=True)
class Host:
    """All that a worker holds if its tasks bring their own ops, as those of a sweep do."""

    device: str


@dataclass(frozen=True)
class Subject(Host):
    """What a worker holds for the run of one spec."""

    spec: Spec
    checks: tuple[Check, ...] = ()  # those of the run; the built-in ones need not be listed

    def check(self, name: str) -> Check:
        return BUILT_IN.get(name) or next(check for check in self.checks if check.name == name)


# A generator function that can be pickled. It runs in the worker on what that holds, and yields its answers.
Task = Callable[[Any], Iterator[Any]]
