"""`opcheck sweep aten`: the engine's checks around every sample of torch's OpInfo database."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.compat import preload
from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.project import known
from opcheck.reporting.digest import RunDigest
from opcheck.reporting.digesting import digest_of
from opcheck.sweep.entry import CHECKS, Sweeper, blank_run, checks_of
from opcheck.sweep.journal import Journal
from opcheck.sweep.lanes import Lanes, Lost

Progress = Callable[[Sequence[RunDigest], int], None]  # the runs so far, and how many there will be


class Sweep:
    def __init__(
        self,
        settings: Settings,
        ops: Sequence[str] = (),
        max_calls: int | None = None,
        known_failures: Sequence[known.KnownFailure] = (),
    ) -> None:
        if not checks_of(settings):
            raise UsageError(f"a sweep has only these checks: {', '.join(CHECKS)} (with --compile)")
        self.settings, self.ops, self.max_calls, self.known_failures = settings, ops, max_calls, known_failures
        key = torch.__version__, replace(settings, isolation="auto"), sorted(ops), max_calls, known_failures
        self.journal = Journal(settings.folder, key)
        self.resumed = 0
        self.complete = False  # every entry has been run to its end

    def run(self, jobs: int, progress: Progress) -> list[RunDigest]:
        """A run for each entry. After Ctrl-C, those that were not reached are marked as interrupted."""
        done: dict[str, RunDigest] = {}
        entries, lost = list(dict.fromkeys(self.ops)), False
        preload(compiler=self.settings.compile)
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Lanes(jobs, self._start_lane)) as lanes:
            entries = self._entries(lanes)
            done |= {entry: run for entry in entries if (run := self.journal.read(entry))}
            self.resumed = len(done)
            progress([*done.values()], len(entries))
            for entry, answer in lanes.map(entry for entry in entries if entry not in done):
                if isinstance(answer, Lost):
                    done[entry], lost = self._blank(entry, unchecked=answer.reason), True
                else:
                    done[entry] = answer
                    self.journal.write(answer)
                progress([*done.values()], len(entries))
            self.complete = not lost
        return [done.get(entry) or self._blank(entry, interrupted=True) for entry in entries or ["aten"]]

    def _blank(self, entry: str, **fields: Any) -> RunDigest:
        return replace(digest_of(blank_run(entry, self.settings)), **fields)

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

    def _start_lane(self) -> Callable[[str | None], Any]:
        return functools.partial(self._answer, Sweeper(self.settings, self.max_calls))

    def _answer(self, sweeper: Sweeper, entry: str | None) -> Any:
        if entry is None:
            return sweeper.entries()
        return digest_of(known.set_apart(sweeper.run(entry), self.known_failures))
