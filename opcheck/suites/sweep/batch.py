"""Named runs side by side, which go on where an earlier command was cut. A sweep and an audit are each one."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.engine import Settings
from opcheck.model.findings import Run
from opcheck.report.digest import RunDigest
from opcheck.report.digesting import digest_of
from opcheck.suites.sweep.journal import Journal
from opcheck.workers.fork import preload_for_forks
from opcheck.workers.lanes import Lanes, Lost
from opcheck.workers.limits import OutOfTime

Progress = Callable[[Sequence[RunDigest], int], None]  # the runs so far, and how many there will be


class Batch(ABC):
    def __init__(self, settings: Settings, names: Sequence[str], key: Sequence[object]) -> None:
        """`key` is all that the results depend on, apart from the settings."""
        self.ends = settings.ends
        # The lanes have no deadline of their own: this process ends them, and an unfinished entry is run again.
        self.settings = replace(settings, jobs=1, lanes=settings.jobs, time_budget=None, deadline=None)
        deciding = replace(self.settings, lanes=1, isolation="auto")
        self.journal = Journal(settings.folder, (torch.__version__, deciding, *key))
        self._names = names
        self._done: dict[str, RunDigest] = {}
        self.resumed = 0
        self.complete = False  # every entry has been run to its end

    @abstractmethod
    def _start_lane(self) -> contextlib.AbstractContextManager[Callable[[Any], Any]]:
        """In a lane. It gives the function that makes the digest of an entry from its name."""

    @abstractmethod
    def _blank_run(self, name: str) -> Run: ...

    def _entries(self, lanes: Lanes) -> Sequence[str]:
        """The names, for a batch that learns them only from a lane."""
        return self._names

    def _version(self, name: str) -> str:
        """An entry is not resumed once this has changed."""
        return ""

    def _may_lack_room(self, run: RunDigest) -> bool:
        """Whether its result may be the doing of the entries that ran beside it. It then runs again, alone."""
        return False

    def run(self, progress: Progress) -> list[RunDigest]:
        """A run for each entry. Those that Ctrl-C or the time budget left out are marked so."""
        left_out: dict[str, Any] = {}
        try:
            preload_for_forks(self.settings.compile)
            with contextlib.closing(Lanes(self.settings.lanes, self._start_lane, self.ends)) as lanes:
                self._run_entries(lanes, progress)
        except KeyboardInterrupt:
            left_out = {"interrupted": True}
        except OutOfTime:
            left_out = {"cut_short": True, "unchecked": "the time budget ran out"}
        return [self._done.get(name) or self._blank(name, **left_out) for name in self._names]

    def _run_entries(self, lanes: Lanes, progress: Progress) -> None:
        self._names, done = self._entries(lanes), self._done
        versions = {name: self._version(name) for name in self._names}
        done |= {name: run for name in self._names if (run := self.journal.read(name, versions[name]))}
        self.resumed = len(done)
        progress([*done.values()], len(self._names))
        lost_any = False
        for name, answer in self._answers(lanes, [name for name in self._names if name not in done]):
            if isinstance(answer, Lost):
                done[name], lost_any = self._blank(name, unchecked=answer.reason), True
            else:
                done[name] = answer
                self.journal.write(answer, versions[name])
            progress([*done.values()], len(self._names))
        self.complete = not lost_any

    def _answers(self, lanes: Lanes, names: Sequence[str]) -> Iterator[tuple[str, RunDigest | Lost]]:
        crowded_out, has_company = [], min(lanes.count, len(names)) > 1
        for name, answer in lanes.map(names):
            if has_company and not isinstance(answer, Lost) and self._may_lack_room(answer):
                crowded_out.append(name)
            else:
                yield name, answer
        lanes.close()  # idle lanes still hold their spare workers
        for name in crowded_out:
            yield from lanes.map([name])

    def _blank(self, name: str, **fields: Any) -> RunDigest:
        return replace(digest_of(self._blank_run(name)), **fields)
