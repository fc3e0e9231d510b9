"""How the pytest plugin reaches the calls of `opcheck.check` that a test makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opcheck.project.config import Config

if TYPE_CHECKING:
    from opcheck.report.report import Report


@dataclass
class Host:
    config: Config
    reports: list[Report] = field(default_factory=list)


_hosts: list[Host] = []  # not a context variable, which a test's own threads would not see


def current() -> Host | None:
    return _hosts[-1] if _hosts else None


@contextlib.contextmanager
def hosting(host: Host) -> Iterator[None]:
    _hosts.append(host)
    try:
        yield
    finally:
        _hosts.pop()
