"""`opcheck sweep aten`: the engine's checks around every sample of torch's OpInfo database."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.model.findings import Run
from opcheck.project import known
from opcheck.report.digesting import digest_of
from opcheck.suites.sweep.back_end import Setup
from opcheck.suites.sweep.batch import Batch
from opcheck.suites.sweep.entry import Sweeper, blank_run, checks_of, possible_checks, sweeper
from opcheck.suites.sweep.journal import version_of_sources
from opcheck.suites.sweep.samples import Target
from opcheck.workers.lanes import Lanes, Lost


class Sweep(Batch):
    def __init__(
        self,
        settings: Settings,
        ops: Sequence[str] = (),
        max_calls: int | None = None,
        known_failures: Sequence[known.KnownFailure] = (),
        target: Target | None = None,
    ) -> None:
        self.target = target = target or Target()
        if not checks_of(settings, target):
            names = ", ".join(possible_checks(target)).replace("compile", "compile (with --compile)")
            raise UsageError(f"{'a' if target.is_stock else 'this'} sweep has only these checks: {names}")
        if target.against == settings.device and not target.setup:
            raise UsageError(f"without --setup, {settings.device} would be held against itself")
        self.ops, self.max_calls, self.known_failures = ops, max_calls, known_failures
        # Without `ops`, one name stands for all until a lane has loaded the database.
        entries = [*dict.fromkeys(ops)] or ["aten"]
        back_end = version_of_sources(_sources_of(target.setup)) if target.setup else ""
        super().__init__(settings, entries, (sorted(ops), max_calls, known_failures, target, back_end))

    def _blank_run(self, name: str) -> Run:
        return blank_run(name, self.settings, self.target)

    def _entries(self, lanes: Lanes) -> list[str]:
        # Every lane is asked, so that they all load the database at the same time.
        *_, (_, names) = lanes.map([None] * min(lanes.count, len(self.ops) or lanes.count))
        if isinstance(names, Lost | UsageError):
            raise UsageError(names.reason) if isinstance(names, Lost) else names
        for name in self.ops:
            if name not in names:
                near = [other for other in names if other.startswith(f"{name}.") or other.endswith(f".{name}")]
                near = near or difflib.get_close_matches(name, names, n=3)
                hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
                raise UsageError(f"torch {torch.__version__} has no OpInfo named {name!r}.{hint}")
        return list(dict.fromkeys(self.ops)) or names

    @contextlib.contextmanager
    def _start_lane(self) -> Iterator[Callable[[str | None], Any]]:
        with sweeper(self.settings, self.max_calls, self.target) as own:
            yield functools.partial(self._answer, own)

    def _answer(self, sweeper: Sweeper, entry: str | None) -> Any:
        if entry is None:
            return sweeper.entries()
        return digest_of(known.set_apart(sweeper.run(entry), self.known_failures))


def _sources_of(setup: Setup) -> list[Path]:
    """Its module, or its whole package. They are found without an import, which only a worker may make."""
    with mock.patch.object(sys, "path", [setup.folder, *sys.path]):
        found = importlib.util.find_spec(setup.module.partition(".")[0])
    if not (found and found.origin):
        return []
    return [Path(found.origin).parent if found.submodule_search_locations else Path(found.origin)]
