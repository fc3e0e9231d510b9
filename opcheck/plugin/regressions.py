"""Saved cases as regression tests."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from opcheck.case import store
from opcheck.engine import replay
from opcheck.errors import Interrupted, UsageError
from opcheck.plugin import options
from opcheck.plugin.items import CheckItem, absence
from opcheck.project import known
from opcheck.report.digest import RunDigest
from opcheck.report.digesting import digest_of
from opcheck.report.report import Report


class CaseFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        try:
            saved, project = store.load(self.path), options.for_node(self)
        except UsageError as error:
            raise self.CollectError(f"opcheck: {error}") from None
        home = saved.device.partition(":")[0]  # which of a machine's GPUs it was does not matter
        named = project.options.get("devices")
        for device in named or ["cpu" if absence(home) else home]:
            yield CaseItem.from_parent(
                self,
                name=f"replay[{saved.case.check}-{device}]",
                check=saved.case.check,
                device=device,
                project=project,
                guessed=device.partition(":")[0] != home,
            )


class CaseItem(CheckItem):
    def run(self) -> RunDigest:
        run = replay(self.path, self.project.settings(), self.device)
        if run.interrupted:
            raise Interrupted(Report([run]))
        return digest_of(known.set_apart(run, self.project.known_failures), self.nodeid)
