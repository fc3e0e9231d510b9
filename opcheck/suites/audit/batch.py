"""Many solutions side by side. Each has processes of its own, so that none can harm another."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from opcheck.checks.registry import all_checks
from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.model.findings import Run
from opcheck.project import known
from opcheck.report.digest import RunDigest
from opcheck.report.digesting import digest_of
from opcheck.suites.audit import CHECKS
from opcheck.suites.audit.files import fingerprint
from opcheck.suites.audit.pairing import Entry, is_a_solution, version_of_the_problem
from opcheck.suites.audit.solution import audit_solution, blank_run
from opcheck.suites.sweep.batch import Batch
from opcheck.suites.sweep.journal import version_of_sources
from opcheck.support.interpreter import is_interpreted
from opcheck.workers.fork import LEAVE_CUDA_ALONE, has_accelerator
from opcheck.workers.lanes import Lanes, Lost
from opcheck.workers.spares import sharing_spares
from opcheck.workers.worker import Isolation

EXAMPLES = 50  # for each solution, so that a hundred take minutes


def default_settings() -> dict[str, Any]:
    """Where an audit's differ from those of other runs."""
    with mock.patch.dict(os.environ, LEAVE_CUDA_ALONE):
        device = "cuda" if has_accelerator() and not is_interpreted() else "cpu"
    return {"device": device, "max_examples": EXAMPLES, "checks": [*(check.name for check in CHECKS), *all_checks()]}


class Audit(Batch):
    def __init__(
        self, entries: Sequence[Entry], settings: Settings, known_failures: Sequence[known.KnownFailure]
    ) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self.known_failures = known_failures
        if settings.isolation == Isolation.NONE and len(entries) > 1:
            raise UsageError("without isolation one solution could harm the next, so name only one")
        folders = {entry.solution.parent for entry in entries}
        self.helpers = {folder: version_of_sources(_helpers_in(folder)) for folder in folders}
        super().__init__(settings, [*self.entries], (is_interpreted(), settings.scope, known_failures))

    def _blank_run(self, name: str) -> Run:
        return blank_run(self.entries[name], self.settings)

    def _version(self, name: str) -> str:
        entry = self.entries[name]
        if not entry.problem:
            return entry.obstacle
        versions = fingerprint(str(entry.solution)), version_of_the_problem(entry.problem), entry.precision
        return "".join(versions) + self.helpers[entry.solution.parent]

    def _may_lack_room(self, run: RunDigest) -> bool:
        """A full GPU shows in many ways, such as an internal error of cuDNN or a worker that cannot start."""
        return self.settings.device != "cpu" and bool(run.unchecked) and not self.entries[run.op].obstacle

    def _answers(self, lanes: Lanes, names: Sequence[str]) -> Iterator[tuple[str, RunDigest | Lost]]:
        """Neighbours have problems of like size. Large ones take turns on a GPU, so together they leave cores idle."""
        is_in_order = self.settings.device == "cpu"
        return super()._answers(
            lanes, names if is_in_order else sorted(names, key=lambda name: zlib.crc32(os.fsencode(name)))
        )

    @contextlib.contextmanager
    def _start_lane(self) -> Iterator[Callable[[str], RunDigest]]:
        with sharing_spares():  # a spare has run nothing, so it may serve any solution
            yield self._answer

    def _answer(self, name: str) -> RunDigest:
        try:
            run = audit_solution(self.entries[name], self.settings)
        except UsageError as error:
            return self._blank(name, unchecked=str(error))
        return digest_of(known.set_apart(run, self.known_failures))


def _helpers_in(folder: Path) -> list[Path]:
    """The modules, packages and other files that the solutions there may use."""
    packages = [path.parent for path in folder.glob("*/__init__.py")]
    files = [path for path in folder.iterdir() if path.is_file()]
    return packages + [path for path in files if path.suffix != ".py" or not is_a_solution(path)]
