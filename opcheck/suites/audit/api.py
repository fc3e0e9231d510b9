"""`opcheck.check_solutions`: the audit as a call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opcheck.api import conclude, project_config
from opcheck.errors import UsageError, require_known, require_type
from opcheck.model.kinds import Gap
from opcheck.report.digest import Digest
from opcheck.report.digesting import digest_of
from opcheck.report.report import Report
from opcheck.suites.audit.batch import default_settings
from opcheck.suites.audit.display import lines_of
from opcheck.suites.audit.pairing import entries
from opcheck.suites.audit.solution import audit_solution, blank_run
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.support.text import printable
from opcheck.workers.spares import keeping_spares

PathLike = str | os.PathLike[str]
_OPTIONS = (
    *("scope", "precision", "device", "seed", "strict", "compile", "checks", "effort", "max_examples"),
    *("max_elements", "timeout", "isolation", "jobs", "time_budget", "folder"),
)


@dataclass
class AuditReport(Report):
    def __str__(self) -> str:
        digest = Digest([digest_of(run) for run in self.runs], self.stale)
        return printable("\n".join(text for text, _ in lines_of(digest, resumed=0))).lstrip("\n")


def check_solutions(
    paths: PathLike | Sequence[PathLike],
    problem: PathLike | None = None,
    *,
    raise_exception: bool = True,
    **options: Any,
) -> Report:
    """Judge generated kernels as `opcheck audit` does, one after another. They are executed, with no sandbox.

    `report.runs` has one run for each solution, and `run.extras["benchmark_verdict"]` is its benchmark's own verdict.
    Clean workers stay ready between calls, and a problem's results are kept where that is quicker than computing them
    again. No worker runs two solutions.

    Options: `scope`, `precision`, `device`, `seed`, `strict`, `compile`, `checks`, `effort`, `max_examples`,
    `max_elements`, `timeout`, `isolation`, `jobs`, `time_budget`, `folder`.

    Examples:
        >>> with open("lazy.py", "w") as file:
        ...     print("import torch; Model = ModelNew = torch.nn.ReLU", file=file)
        ...     print("get_init_inputs, get_inputs = list, lambda: [torch.rand(4)]", file=file)
        >>> opcheck.check_solutions("lazy.py", raise_exception=False).findings[0].check
        'fallback'
    """
    __tracebackhide__ = True
    require_known("option", options, _OPTIONS)
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for each in given:
        require_type("a solution", each, str | os.PathLike, "a path")
    rows = entries([*map(Path, given)], Path(problem) if problem else None, options.pop("precision", None) or "")
    if options.get("isolation") == "none":
        raise UsageError("without isolation one solution could harm the next, and the caller")
    settings = project_config().but(**options).settings(**default_settings() | {"jobs": 1}).started()
    settings = replace(settings, earlier=frozenset())  # a loop may give every solution the same name
    report = AuditReport()
    with sigterm_as_interrupt(), keeping_spares():
        for entry in rows:
            try:
                report.runs.append(audit_solution(entry, settings, keeps_results=True))
            except UsageError as error:
                report.runs.append(replace(blank_run(entry, settings), gap=Gap.NOTHING_RAN, unchecked=str(error)))
            if report.runs[-1].interrupted:
                break
    return conclude(report, raise_exception)
