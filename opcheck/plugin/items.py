"""What the items of specs and of saved cases have in common."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch

from opcheck.engine.settings import present_device
from opcheck.errors import UsageError
from opcheck.plugin import delivery
from opcheck.project.config import Config
from opcheck.report.digest import RunDigest, TallyDigest
from opcheck.support.text import printable

# No exception type means "not on this device", so the op's own words are all there is to go by.
_DEVICE_REFUSAL = re.compile(r"\b(cuda|gpu|cpu|is_cuda|is_cpu|backend|active drivers?)\b", re.IGNORECASE)


class CheckItem(pytest.Item):
    """One check of one op on one device."""

    def __init__(self, *, check: str, device: str, project: Config, guessed: bool, **node: Any) -> None:
        # Given as text, the id is parsed as the cache's ids are. Otherwise pytest 9.2 misses the item under --lf.
        super().__init__(**node, nodeid=f"{node['parent'].nodeid}::{node['name']}")
        self.check, self.device, self.project = check, device, project
        self.guessed = guessed  # nobody has said that the op runs on this device

    def run(self) -> RunDigest:
        raise NotImplementedError

    def runtest(self) -> None:
        required = self.config.option.opcheck_require_gpu and self.device != "cpu"
        if problem := absence(self.device):
            if required:
                pytest.fail(problem, pytrace=False)
            _skip(problem)
        try:
            run = self.run()
        except UsageError as error:
            tallies = {self.check: TallyDigest()}
            run = RunDigest(self.nodeid, self.device, 0, str(torch.__version__), tallies=tallies, unchecked=str(error))
        else:
            if self.guessed and not required and (refusal := _refusal_of_device(run)):
                _skip(printable(f"{run.op} does not run on {self.device}: {refusal}"))
        delivery.send(self, run.only(self.check))
        status, detail = run.outcome(self.check)
        detail = printable(detail)
        match status:
            case "failed":
                pytest.fail("\n".join([detail, *map(printable, run.notes)]), pytrace=False)
            case "unchecked":
                pytest.fail(f"NOT CHECKED: {printable(run.op)}: {detail}", pytrace=False)
            case "known":
                pytest.xfail(f"known failure: {detail}")
            case "skipped":
                _skip(f"{self.check}: {detail}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True)  # as a skip mark does, so it is not placed in here


def absence(device: str) -> str:
    """Why a device cannot be used here, if it cannot."""
    try:
        present_device(device)
    except UsageError as error:
        return str(error)
    return ""


def _refusal_of_device(run: RunDigest) -> str:
    """The op's complaint, if it never returned and only ever complained of the device."""
    if any(run.tallies[check].passed for check in run.tallies.keys() & {"dense", "layout", "schema"}):
        return ""
    complaints = [finding.raised.partition("\n")[0] for finding in run.findings] or [run.unchecked]
    only_that = all(map(_DEVICE_REFUSAL.search, complaints))
    return complaints[0][:200] if only_that and "out of memory" not in complaints[0] else ""
