"""Many solutions side by side. Each has processes of its own, so that none can harm another."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from opcheck.audit import CHECKS
from opcheck.audit.base import Scope
from opcheck.audit.files import fingerprint
from opcheck.audit.pairing import Entry
from opcheck.audit.solution import audit_solution, blank_run
from opcheck.audit.without_gpu import is_interpreted
from opcheck.checks.registry import all_checks
from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.findings import Run
from opcheck.project import known
from opcheck.reporting.digest import RunDigest
from opcheck.reporting.digesting import digest_of
from opcheck.sweep.batch import Batch
from opcheck.workers.fork import LEAVE_CUDA_ALONE, has_accelerator
from opcheck.workers.spares import sharing_spares

EXAMPLES = 50  # for each solution, so that a hundred take minutes


def default_settings() -> dict[str, Any]:
    """Where an audit's differ from those of other runs."""
    with mock.patch.dict(os.environ, LEAVE_CUDA_ALONE):
        device = "cuda" if has_accelerator() and not is_interpreted() else "cpu"
    return {"device": device, "max_examples": EXAMPLES, "checks": [*(check.name for check in CHECKS), *all_checks()]}


class Audit(Batch):
    def __init__(
        self, entries: Sequence[Entry], scope: Scope, settings: Settings, known_failures: Sequence[known.KnownFailure]
    ) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self.scope, self.known_failures = scope, known_failures
        super().__init__(settings, [*self.entries], (is_interpreted(), scope, known_failures, [*self.entries]))

    def _blank_run(self, name: str) -> Run:
        return blank_run(self.entries[name], self.settings)

    def _version(self, name: str) -> str:
        entry = self.entries[name]
        return fingerprint(str(entry.solution)) + fingerprint(str(entry.problem)) if entry.problem else entry.obstacle

    @contextlib.contextmanager
    def _start_lane(self) -> Iterator[Callable[[str], RunDigest]]:
        with sharing_spares():  # a spare has run nothing, so it may serve any solution
            yield self._answer

    def _answer(self, name: str) -> RunDigest:
        try:
            run = audit_solution(self.entries[name], self.scope, self.settings)
        except UsageError as error:
            return self._blank(name, unchecked=str(error))
        return digest_of(known.set_apart(run, self.known_failures))
