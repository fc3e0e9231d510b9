"""The report that users get back."""

from __future__ import annotations

from dataclasses import dataclass

from opcheck.model.coverage import Coverage
from opcheck.model.findings import Finding, Limit, Run, Runs, Tally
from opcheck.model.spec import Spec
from opcheck.report.terminal import plain_text
from opcheck.source.spec_file import spec_source

__all__ = ["Coverage", "Finding", "Limit", "Report", "Run", "Tally"]


@dataclass
class Report(Runs):
    """The verdict on one op or several. `str(report)` is what the terminal shows.

    Attributes:
        ok (bool): There are no findings, and something really ran for every op.
        findings (list[Finding]): One for each cause. Silently wrong results come first, then crashes, then exceptions.
        limits (list[Limit]): What the op cleanly refuses. Each has a `message`.
        assumptions (list[Assumption]): What the op relies on and does not check. Each has a `message`.
        coverage (Coverage): The kernels and variants that ran, and the lines of the launcher that never did.
        runs (list[Run]): One for each op and device, with its `tallies` by check and its `notes`.
    """

    @property
    def spec(self) -> Spec:
        """The spec that was run; for `opcheck.check`, the one inferred from the example."""
        assert self.runs[0].spec is not None
        return self.runs[0].spec

    def spec_source(self) -> str:
        """That spec as a Python file, to edit and give to `opcheck run`."""
        return spec_source(self.spec, placeholders=True)

    def verbose(self) -> str:
        """`str(report)`, with each check's counts and skips, the inputs that were reached, and the inferred domain."""
        return plain_text(self, verbose=True)

    def __str__(self) -> str:
        return plain_text(self, verbose=False)
