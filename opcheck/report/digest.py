"""A report as plain data. It crosses from an xdist worker to a controller that has neither the op nor torch."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from opcheck.model.kinds import Gap

Status = Literal["failed", "unchecked", "known", "passed", "skipped"]  # the gravest first
Picture = dict[str, Any]  # as pictures.py draws it


@dataclass
class FindingDigest:
    op: str
    check: str
    kind: str
    device: str
    message: str
    conditions: list[str]
    families: list[str] | None
    known: str
    seen_by: list[str]  # its own check, and those that fail only because of it
    call: dict[str, str]
    text: str  # as the terminal shows it
    case: str | None
    script: str | None
    files: dict[str, str]  # the text of the saved files, by path
    memory: list[Picture]
    difference: Picture | None
    scope: str = ""
    cause: str = ""
    module: str | None = None
    likely_cause: str = ""
    raised: str = ""  # the op's exception, if the finding is one

    @property
    def key(self) -> tuple[str, ...]:
        return self.check, self.cause or self.kind, self.known


@dataclass(frozen=True)
class Remark:
    """A limit, or an assumption."""

    op: str
    message: str


@dataclass
class TallyDigest:
    passed: int = 0
    failed: int = 0
    skips: dict[str, int] = field(default_factory=dict)

    @property
    def skipped(self) -> int:
        return sum(self.skips.values())

    def __add__(self, other: TallyDigest) -> TallyDigest:
        return TallyDigest(self.passed + other.passed, self.failed + other.failed, _added(self.skips, other.skips))

    def __str__(self) -> str:
        return f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"


@dataclass
class RunDigest:
    op: str
    device: str
    seed: int
    torch: str
    origin: str = ""  # the test or the spec that it came from, under pytest
    tallies: dict[str, TallyDigest] = field(default_factory=dict)
    findings: list[FindingDigest] = field(default_factory=list)  # known ones too
    limits: list[Remark] = field(default_factory=list)
    limit_lines: list[str] = field(default_factory=list)  # one for each kind
    assumptions: list[Remark] = field(default_factory=list)
    layouts: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, list[int]] = field(default_factory=dict)
    sharpness: dict[str, float] = field(default_factory=dict)
    domain: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    gap: Gap | None = None
    unchecked: str = ""
    interrupted: bool = False
    cut_short: bool = False
    replayed: bool = False
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        ran = bool(self.findings or (self.replayed and self.limits)) or any(
            tally.passed for tally in self.tallies.values()
        )
        return ran and all(finding.known for finding in self.findings) and not (self.unchecked or self.interrupted)

    def outcome(self, check: str) -> tuple[Status, str]:
        """How one check went, and why. pytest's items, JUnit's test cases and the page's cells all say this."""
        tally, seen = self.tallies[check], [finding for finding in self.findings if check in finding.seen_by]
        if new := [finding.text for finding in seen if not finding.known]:
            return "failed", "\n\n".join(new)
        if seen:
            return "known", "; ".join(dict.fromkeys(finding.known for finding in seen))
        if self.interrupted:
            return "unchecked", "the run was interrupted"
        if self.unchecked and (tally.failed or not tally.passed):
            return "unchecked", self.unchecked
        return ("passed", "") if tally.passed else ("skipped", "; ".join(tally.skips) or "no case ran")

    def only(self, check: str) -> RunDigest:
        return replace(
            self,
            tallies={check: self.tallies[check]},
            findings=[finding for finding in self.findings if check in finding.seen_by],
            unchecked=self.unchecked if self.outcome(check)[0] == "unchecked" else "",
        )

    def joined(self, other: RunDigest) -> RunDigest:
        """Two parts that `only` made of one search."""
        findings: dict[tuple[str, ...], FindingDigest] = {}
        for finding in self.findings + other.findings:
            first = findings.get(finding.key, finding)
            findings[finding.key] = replace(first, seen_by=list(dict.fromkeys(first.seen_by + finding.seen_by)))
        return replace(
            self,
            tallies=self.tallies | other.tallies,
            findings=list(findings.values()),
            limits=list(dict.fromkeys(self.limits + other.limits)),
            limit_lines=list(dict.fromkeys(self.limit_lines + other.limit_lines)),
            assumptions=list(dict.fromkeys(self.assumptions + other.assumptions)),
            notes=list(dict.fromkeys(self.notes + other.notes)),
            left_out=list(dict.fromkeys(self.left_out + other.left_out)),
            sharpness=self.sharpness | other.sharpness,
            unchecked=self.unchecked or other.unchecked,
            cut_short=self.cut_short or other.cut_short,
        )

    def __add__(self, other: RunDigest) -> RunDigest:
        """Two searches of one op as one."""
        nothing, sizes = TallyDigest(), self.sizes | other.sizes
        checks = self.tallies | other.tallies
        return replace(
            self.joined(other),
            tallies={check: self.tallies.get(check, nothing) + other.tallies.get(check, nothing) for check in checks},
            layouts=_added(self.layouts, other.layouts),
            dtypes=_added(self.dtypes, other.dtypes),
            sizes={name: sorted({*self.sizes.get(name, ()), *seen}) for name, seen in sizes.items()},
        )


@dataclass
class Digest:
    runs: list[RunDigest]
    stale: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[FindingDigest]:
        return [finding for run in self.runs for finding in run.findings if not finding.known]

    @property
    def limits(self) -> list[Remark]:
        return list(dict.fromkeys(limit for run in self.runs for limit in run.limits))

    @property
    def limit_lines(self) -> list[str]:
        return list(dict.fromkeys(line for run in self.runs for line in run.limit_lines))

    @property
    def assumptions(self) -> list[Remark]:
        return list(dict.fromkeys(assumption for run in self.runs for assumption in run.assumptions))

    @property
    def known(self) -> list[FindingDigest]:
        return [finding for run in self.runs for finding in run.findings if finding.known]

    @property
    def ok(self) -> bool:
        return bool(self.runs) and all(run.ok for run in self.runs)

    def by_op(self) -> dict[tuple[str, str], list[RunDigest]]:
        """The runs of each op on each device."""
        groups: dict[tuple[str, str], list[RunDigest]] = {}
        for run in self.runs:
            groups.setdefault((run.op, run.device), []).append(run)
        return groups


def _added(some: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return {name: some.get(name, 0) + more.get(name, 0) for name in some | more}


def dumps(runs: Sequence[RunDigest]) -> str:
    """ASCII, because xdist cannot send every string."""
    return json.dumps([asdict(run) for run in runs])


def loads(text: str) -> list[RunDigest]:
    return _validator().validate_python(json.loads(text))


@functools.cache
def _validator() -> Any:
    from pydantic import TypeAdapter  # here, since every pytest run imports this module

    return TypeAdapter(list[RunDigest])
