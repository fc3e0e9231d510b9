"""Generated kernels as tests: one item for each."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from opcheck.errors import UsageError
from opcheck.plugin import delivery, options
from opcheck.project import known
from opcheck.project.config import Config
from opcheck.report.digesting import digest_of
from opcheck.suites.audit.batch import default_settings
from opcheck.suites.audit.pairing import Entry, paired, python_files
from opcheck.suites.audit.solution import audit_solution
from opcheck.support.text import printable

_problem_files = functools.cache(python_files)


class SolutionFile(pytest.File):
    def collect(self) -> Iterator[SolutionItem]:
        problems = self.config.option.opcheck_problem
        try:
            project = options.for_node(self)
            entry = paired(self.path, problems, _problem_files(problems) if problems else [])
            entry = replace(entry, precision=self.config.option.opcheck_precision or "")
        except UsageError as error:
            raise self.CollectError(f"opcheck: {error}") from None
        for device in project.options.get("devices") or [default_settings()["device"]]:
            yield SolutionItem.from_parent(self, name=f"audit[{device}]", entry=entry, device=device, project=project)


class SolutionItem(pytest.Item):
    def __init__(self, *, entry: Entry, device: str, project: Config, **node: Any) -> None:
        super().__init__(**node, nodeid=f"{node['parent'].nodeid}::{node['name']}")
        self.entry, self.device, self.project = entry, device, project

    def runtest(self) -> None:
        try:
            settings = self.project.settings(**default_settings() | {"device": self.device})
            found = audit_solution(self.entry, settings)
        except UsageError as error:
            raise pytest.fail.Exception(f"NOT CHECKED: {printable(str(error))}", pytrace=False) from None
        if found.interrupted:
            raise KeyboardInterrupt
        delivery.send(self, run := digest_of(known.set_apart(found, self.project.known_failures), self.nodeid))
        if new := [finding.text for finding in run.findings if not finding.known]:
            pytest.fail("\n\n".join(new), pytrace=False)
        if not run.ok:
            pytest.fail(printable(f"NOT CHECKED: {run.op}: {run.unchecked}"), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
