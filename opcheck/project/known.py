"""Known failures: findings that a project has accepted, named by what stays the same from seed to seed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opcheck.errors import unknown
from opcheck.model.kinds import Family
from opcheck.project import pyproject
from opcheck.report.text import headline
from opcheck.support.text import counted, printable, shown_path

if TYPE_CHECKING:
    from opcheck.model.findings import Finding, Run
    from opcheck.report.digest import FindingDigest, RunDigest

KEY = "known-failures"


@dataclass(frozen=True, kw_only=True)
class KnownFailure:
    """An optional field that is empty matches anything."""

    op: str
    check: str
    reason: str
    device: str = ""
    torch: str = ""  # a version specifier
    kind: str = ""
    cause: str = ""  # the key of the finding
    depends_on: tuple[str, ...] = ()  # families of conditions, of which the finding must have one

    def applies(self, op: str, device: str, torch: str) -> bool:
        from packaging.specifiers import SpecifierSet
        from packaging.version import Version

        # A nightly or a vendor's build counts as the release that it leads to.
        in_version = not self.torch or Version(torch).base_version in SpecifierSet(self.torch)
        return self.op in (op, printable(op)) and self.device in ("", device, device.partition(":")[0]) and in_version

    def matches(self, finding: Finding | FindingDigest, torch: str) -> bool:
        families = finding.families
        return (
            self.applies(finding.op, finding.device, torch)
            and self.check == finding.check
            and self.kind in ("", finding.kind)
            and (self.cause in ("", printable(finding.cause)) or not finding.cause)  # a replay works out no cause
            and (not self.depends_on or families is None or not set(families).isdisjoint(self.depends_on))
        )

    def __str__(self) -> str:
        return f"[{self.check}] {self.op}{f' on {self.device}' if self.device else ''}: {self.reason}"


def set_apart(run: Run, entries: Sequence[KnownFailure]) -> Run:
    """Move the findings that entries match from `run.findings` to `run.known`."""
    import torch

    for finding in run.findings:
        finding.known = next((entry.reason for entry in entries if entry.matches(finding, torch.__version__)), "")
    for entry in entries:
        if entry.op == run.op:
            run.notes += [f"The known failure {entry.reason!r} has an {error}" for error in _misspellings(entry, run)]
    run.known += [finding for finding in run.findings if finding.known]
    run.findings = [finding for finding in run.findings if not finding.known]
    return run


def _misspellings(entry: KnownFailure, run: Run) -> Iterator[ValueError]:
    """Only a run shows these: a project defines its checks on import, and a condition may be an argument's name."""
    from opcheck.checks.registry import check_named, check_names

    if entry.check not in check_names():
        yield unknown("check", entry.check, check_names())
        return
    families = [*map(str, Family), *check_named(entry.check).options]
    for spec in filter(None, (run.spec, *(finding.spec for finding in run.findings))):
        families += [*spec.args, *spec.kwargs, *spec.params]
    for name in entry.depends_on:
        if name not in families:
            yield unknown("depends-on", name, dict.fromkeys(families))


def stale(entries: Iterable[KnownFailure], runs: Sequence[RunDigest]) -> list[str]:
    """The entries whose op and check were searched, and that no finding of any run matches."""

    def searched(entry: KnownFailure, run: RunDigest) -> bool:
        complete = not (run.replayed or run.cut_short or run.interrupted or run.unchecked)
        passed = entry.check in run.tallies and run.tallies[entry.check].passed > 0
        return complete and passed and entry.applies(run.op, run.device, run.torch)

    return [
        str(entry)
        for entry in entries
        if any(searched(entry, run) for run in runs)
        if not any(entry.matches(finding, run.torch) for run in runs for finding in run.findings)
    ]


def write(path: Path, findings: Iterable[FindingDigest]) -> str:
    """Add an entry for each finding that has none, and say what was done."""
    entries: dict[str, pyproject.Entry] = {}
    for finding in findings:
        entry: dict[str, str | list[str]] = {"op": printable(finding.op), "check": finding.check}
        entry |= {"device": finding.device.partition(":")[0], "kind": finding.kind}
        entry |= {"cause": printable(finding.cause)} if finding.cause else {}
        entries.setdefault(str(entry), entry | {"reason": printable(headline(finding))})
    if entries:
        pyproject.append(path, KEY, list(entries.values()))
    return f"Added {counted(len(entries), 'known failure')} to {shown_path(path)}."
