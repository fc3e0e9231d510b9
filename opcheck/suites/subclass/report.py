"""A report with one run for each op of a subclass, and a table of what it supports."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from opcheck.model.findings import Run, Tally
from opcheck.model.kinds import Gap, SkipKind
from opcheck.model.outcome import Failed, Skipped
from opcheck.report.report import Report
from opcheck.report.text import verdict
from opcheck.support.text import printable

_NOT_TRACEABLE = Skipped("tracing needs an op that raises NotImplementedError", SkipKind.UNSUPPORTED)


@dataclass
class Support:
    """What came of one call, such as `w.t()`."""

    op: str
    passed: int = 0
    faulty: bool = False
    refusals: Counter[str] = field(default_factory=Counter)
    unchecked: str = ""  # why it may never have run
    blocked: bool = False  # by another call that it is built from

    def add(self, tally: Tally) -> None:
        refusals = tally.skips_of(SkipKind.UNSUPPORTED)
        self.passed += tally.passed
        self.refusals += refusals
        self.unchecked = self.unchecked or next(iter(tally.skips - refusals), "")

    @property
    def status(self) -> str:
        if self.faulty:
            return "faulty"
        if self.passed:
            return "partly" if self.refusals else "supported"
        return "unsupported" if self.refusals else "not checked"

    @property
    def reason(self) -> str:
        if self.faulty or self.status == "supported":
            return ""
        return self.refusals.most_common(1)[0][0] if self.refusals else self.unchecked


@dataclass
class SubclassReport(Report):
    subclass: str = ""
    loss: float = 0.0  # of `make`, relative to the largest value
    support: dict[str, Support] = field(default_factory=dict)  # by call

    @property
    def leaks(self) -> bool:
        return any(finding.check == "leak" for finding in self.findings)

    def is_faulty(self, *ops: str) -> bool:
        return any(row.faulty for row in self.support.values() if row.op in ops)

    def is_sound(self, call: str) -> bool:
        return call in self.support and self.support[call].status in ("supported", "partly")

    def rules_out(self, call: str) -> bool:
        row = self.support.get(call)
        return row is not None and (row.blocked or row.status in ("faulty", "unsupported"))

    def block(self, op: str, call: str, need: str) -> None:
        row = Support(op, unchecked=f"it needs {need}", blocked=True)
        if need in self.support and self.support[need].status == "unsupported":
            row.refusals[row.unchecked] = 1
        self.support[call] = row

    def add(self, op: str, call: str, run: Run) -> None:
        row = self.support.setdefault(call, Support(op))
        # The engine tells causes apart by their inputs. Here several inputs only show one handler's fault.
        run.findings = list({finding.check: finding for finding in reversed(run.findings)}.values())
        for finding in list(run.findings):
            if finding.check in ("fake", "compile") and _needs_an_unsupported_op(finding.failure):
                run.findings.remove(finding)
                run.tallies[finding.check] = Tally()
                run.tallies[finding.check].add(_NOT_TRACEABLE)
        # A call that the subclass does not support is a row of the table, and no gap in the verdict.
        if run.gap in (Gap.NOTHING_RAN, Gap.NOTHING_COMPARED):
            run.gap, run.unchecked = None, ""
        # A leak leaves the results right, so later calls may still build on this one.
        row.faulty |= any(finding.check != "leak" for finding in run.findings)
        for check, tally in run.tallies.items():
            if check != "leak":
                row.add(tally)
        if row.passed or run.findings or run.interrupted or run.unchecked:
            self._merge(run)

    def conclude(self, out_of_time: bool) -> None:
        """That `make` works says nothing about the subclass."""
        if not self.runs or self.findings:
            return
        last = self.runs[-1]
        if out_of_time:
            last.cut_short = True
            last.notes.append("The time budget ended the run. The calls that are not listed did not run.")
        if not last.gap and not any(row.passed for row in self.support.values() if row.op != "make"):
            last.gap = Gap.OUT_OF_TIME if out_of_time else Gap.NOTHING_RAN
            last.unchecked = "the time budget ran out" if out_of_time else "the subclass supports none of these calls"

    def _merge(self, run: Run) -> None:
        if not (known := next((other for other in self.runs if other.op == run.op), None)):
            self.runs.append(run)
            return
        for check, tally in run.tallies.items():
            known.tallies.setdefault(check, Tally()).merge(tally)
        known.coverage.layouts += run.coverage.layouts
        known.coverage.dtypes += run.coverage.dtypes
        known.findings += run.findings
        known.notes += [note for note in run.notes if note not in known.notes]
        known.gap, known.unchecked = known.gap or run.gap, known.unchecked or run.unchecked
        known.interrupted, known.cut_short = run.interrupted, run.cut_short

    def __str__(self) -> str:
        loss = f", which is lossy: make is off by up to {self.loss:.2%} of the largest value" if self.loss else ""
        lines = [f"{self.subclass}{loss}", f"  {'op':<16} {'call':<46} {'status':<12} {'passed':>6}"]
        for call, row in self.support.items():
            lines.append(
                f"  {row.op:<16} {call.rstrip(','):<46} {row.status:<12} {row.passed:>6}  {row.reason}".rstrip()
            )
        lines += [f"  {note}" for note in dict.fromkeys(note for run in self.runs for note in run.notes)]
        lines += [f"  Known failure: [{finding.check}] {finding.op}: {finding.known}" for finding in self.known]
        lines += [f"  Stale: {entry}" for entry in self.stale]
        return "\n\n".join([printable("\n".join(lines)), *map(str, self.findings), verdict(self)])


def _needs_an_unsupported_op(failed: Failed) -> bool:
    """The compiler wraps the subclass's exception in its own."""
    return NotImplementedError.__name__ in failed.causes
