"""`opcheck sweep aten`: the engine's checks around every sample of torch's OpInfo database."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.project import known
from opcheck.reporting.digest import RunDigest
from opcheck.reporting.digesting import digest_of
from opcheck.sweep.entry import Sweeper, blank_run, checks_of, possible_checks, sweeper
from opcheck.sweep.journal import Journal
from opcheck.sweep.samples import Target
from opcheck.workers.fork import preload_for_forks
from opcheck.workers.lanes import Lanes, Lost
from opcheck.workers.limits import OutOfTime

Progress = Callable[[Sequence[RunDigest], int], None]  # the runs so far, and how many there will be


class Sweep:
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
        self.ends = settings.ends
        # The lanes have no deadline of their own: this process ends them, and an unfinished entry is run again.
        self.settings = replace(settings, time_budget=None, deadline=None)
        key = (
            torch.__version__,
            replace(self.settings, isolation="auto", jobs=1),
            sorted(ops),
            max_calls,
            known_failures,
            target,
        )
        self.journal = Journal(settings.folder, key)
        self._names = list(dict.fromkeys(ops))  # all of the database's, once a lane has loaded it
        self._done: dict[str, RunDigest] = {}
        self.resumed = 0
        self.complete = False  # every entry has been run to its end

    def run(self, progress: Progress) -> list[RunDigest]:
        """A run for each entry. Those that Ctrl-C or the time budget left out are marked so."""
        left_out: dict[str, Any] = {}
        try:
            preload_for_forks(self.settings.compile)
            with contextlib.closing(Lanes(self.settings.jobs, self._start_lane, self.ends)) as lanes:
                self._run_entries(lanes, progress)
        except KeyboardInterrupt:
            left_out = {"interrupted": True}
        except OutOfTime:
            left_out = {"cut_short": True, "unchecked": "the time budget ran out"}
        return [self._done.get(entry) or self._blank(entry, **left_out) for entry in self._names or ["aten"]]

    def _run_entries(self, lanes: Lanes, progress: Progress) -> None:
        self._names, done = self._entries(lanes), self._done
        done |= {entry: run for entry in self._names if (run := self.journal.read(entry))}
        self.resumed = len(done)
        progress([*done.values()], len(self._names))
        lost_any = False
        for entry, answer in lanes.map(entry for entry in self._names if entry not in done):
            if isinstance(answer, Lost):
                done[entry], lost_any = self._blank(entry, unchecked=answer.reason), True
            else:
                done[entry] = answer
                self.journal.write(answer)
            progress([*done.values()], len(self._names))
        self.complete = not lost_any

    def _blank(self, entry: str, **fields: Any) -> RunDigest:
        return replace(digest_of(blank_run(entry, self.settings, self.target)), **fields)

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
