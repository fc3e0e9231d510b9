"""A spec's test items: one for each check and device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from opcheck.case.store import Address
from opcheck.checks.attribution import RESULTS
from opcheck.checks.registry import MAY_COMPILE, check_named, with_their_parts
from opcheck.engine import run_spec
from opcheck.errors import Interrupted
from opcheck.model.spec import Spec
from opcheck.plugin import options
from opcheck.plugin.items import CheckItem, absence
from opcheck.plugin.sharing import searched_once
from opcheck.project import known
from opcheck.report.digest import RunDigest
from opcheck.report.digesting import digest_of
from opcheck.report.report import Report


@dataclass(eq=False)
class Search:
    """What the items of one spec on one device share. The first to run does the eager checks for all."""

    spec: Spec
    origin: str
    earlier: frozenset[str]
    runs: dict[str, RunDigest] = field(default_factory=dict)  # by batch


class SpecItem(CheckItem):
    def __init__(self, *, search: Search, **item: Any) -> None:
        super().__init__(**item)
        self.search = search
        # Compiling takes long enough to be worth a worker of its own.
        self.compiles = self.project.options.get("compile", False) and self.check in MAY_COMPILE
        self.batch = self.check if self.compiles else "eager"
        if self.config.pluginmanager.has_plugin("xdist"):
            self.add_marker(pytest.mark.xdist_group(f"{self.name.partition('[')[0]}-{self.batch}-{self.device}"))

    def run(self) -> RunDigest:
        if self.batch not in self.search.runs:
            name = f"{self.search.origin} {self.device} {self.batch}"
            self.search.runs[self.batch] = searched_once(self.config, name, self._search)
        return self.search.runs[self.batch]

    def _search(self) -> RunDigest:
        selected = {
            item.check
            for item in self.session.items
            if isinstance(item, SpecItem) and (item.search, item.batch) == (self.search, self.batch)
        }
        needed = _with_what_they_need(selected)
        settings = self.project.settings(device=self.device)
        checks = [check for check in settings.checks if check in needed]
        run = run_spec(
            self.search.spec, replace(settings, checks=checks, compile=self.compiles, earlier=self.search.earlier)
        )
        if known.set_apart(run, self.project.known_failures).interrupted:
            raise Interrupted(Report([run]))
        digest = digest_of(run, self.search.origin)
        # A wrong result may have been passed on to a check that says more about it, and whose item is not selected.
        for finding in digest.findings:
            if finding.check in RESULTS and selected.isdisjoint(finding.seen_by):
                finding.seen_by += [check for check in ("dense", "layout") if check in selected][:1]
        return digest


def _with_what_they_need(selected: set[str]) -> set[str]:
    """A check must see the same calls, and name the same causes, whichever items are selected."""
    return {
        *with_their_parts([*selected]),
        *RESULTS,
        *(other for name in selected for other in check_named(name).blocked_by),
    }


def spec_items(module: pytest.Module, variable: str, spec: Spec) -> Iterator[SpecItem]:
    project = options.for_node(module)
    settings = project.settings()
    if spec.address is None:
        root = module.config.rootpath
        relative = module.path.relative_to(root).as_posix() if module.path.is_relative_to(root) else None
        address = Address(variable, file=str(module.path), project_file=relative)
        spec = replace(spec, name=spec.name or variable, address=address)
    # Listed before any test runs, so that what one worker saves cannot change what another one does.
    earlier = frozenset(path.name for path in settings.folder.glob("*.json"))
    named = project.options.get("devices")
    devices = [device for device in ("cpu", "cuda") if not absence(device)] if named is None else named
    for device in devices:
        search = Search(spec, f"{module.nodeid}::{variable}", earlier)
        for check in settings.selected_checks(settings.applied(spec)):
            yield SpecItem.from_parent(
                module,
                name=f"{variable}[{check.name}-{device}]",
                search=search,
                check=check.name,
                device=device,
                project=project,
                guessed=named is None and len(devices) > 1,
            )
