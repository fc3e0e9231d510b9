"""Many solutions side by side. Each has processes of its own, so that none can harm another."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from opcheck.audit.base import Scope
from opcheck.audit.files import fingerprint
from opcheck.audit.pairing import Entry
from opcheck.audit.solution import CHECKS, audit_solution, blank_run
from opcheck.audit.without_gpu import is_interpreted
from opcheck.checks.registry import all_checks
from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.project import known
from opcheck.reporting.digest import RunDigest
from opcheck.reporting.digesting import digest_of
from opcheck.sweep import Progress
from opcheck.sweep.journal import Journal
from opcheck.workers.fork import LEAVE_CUDA_ALONE, has_accelerator, preload_for_forks
from opcheck.workers.lanes import Lanes, Lost
from opcheck.workers.limits import OutOfTime
from opcheck.workers.spares import sharing_spares

EXAMPLES = 50  # for each solution, so that a hundred take minutes


def default_settings() -> dict[str, Any]:
    """Where an audit's differ from those of other runs."""
    with mock.patch.dict(os.environ, LEAVE_CUDA_ALONE):
        device = "cuda" if has_accelerator() and not is_interpreted() else "cpu"
    return {"device": device, "max_examples": EXAMPLES, "checks": [*(check.name for check in CHECKS), *all_checks()]}


class Audit:
    def __init__(
        self, entries: Sequence[Entry], scope: Scope, settings: Settings, known_failures: Sequence[known.KnownFailure]
    ) -> None:
        self.entries, self.scope, self.known_failures = entries, scope, known_failures
        self.jobs, self.ends = settings.jobs, settings.ends
        # The lanes have no deadline of their own: this process ends them, and an unfinished solution is run again.
        self.settings = replace(settings, jobs=1, time_budget=None, deadline=None)
        key = torch.__version__, is_interpreted(), scope, self.settings, known_failures, [each.name for each in entries]
        self.journal = Journal(settings.folder, key)
        self._done: dict[Entry, RunDigest] = {}
        self.resumed = 0
        self.complete = False

    def run(self, progress: Progress) -> list[RunDigest]:
        """A run for each solution. Those that Ctrl-C or the time budget left out are marked so."""
        left_out: dict[str, Any] = {}
        try:
            preload_for_forks(self.settings.compile)
            with contextlib.closing(Lanes(self.jobs, self._start_lane, self.ends)) as lanes:
                self._run_entries(lanes, progress)
        except KeyboardInterrupt:
            left_out = {"interrupted": True}
        except OutOfTime:
            left_out = {"cut_short": True, "unchecked": "the time budget ran out"}
        return [self._done.get(entry) or self._blank(entry, **left_out) for entry in self.entries]

    def _run_entries(self, lanes: Lanes, progress: Progress) -> None:
        done, versions = self._done, {entry: _version(entry) for entry in self.entries}
        done |= {entry: run for entry in self.entries if (run := self.journal.read(entry.name, versions[entry]))}
        self.resumed = len(done)
        progress([*done.values()], len(self.entries))
        for entry, answer in lanes.map(entry for entry in self.entries if entry not in done):
            if isinstance(answer, Lost):
                done[entry] = self._blank(entry, unchecked=answer.reason)
            else:
                done[entry] = answer
                self.journal.write(answer, versions[entry])
            progress([*done.values()], len(self.entries))
        self.complete = True

    def _blank(self, entry: Entry, **fields: Any) -> RunDigest:
        return replace(digest_of(blank_run(entry, self.settings)), **fields)

    @contextlib.contextmanager
    def _start_lane(self) -> Iterator[Callable[[Entry], RunDigest]]:
        with sharing_spares():  # a spare has run nothing, so it may serve any solution
            yield self._answer

    def _answer(self, entry: Entry) -> RunDigest:
        try:
            return digest_of(known.set_apart(audit_solution(entry, self.scope, self.settings), self.known_failures))
        except UsageError as error:
            return self._blank(entry, unchecked=str(error))


def _version(entry: Entry) -> str:
    """A row is not resumed once one of its files has changed."""
    return fingerprint(str(entry.solution)) + fingerprint(str(entry.problem)) if entry.problem else entry.obstacle
