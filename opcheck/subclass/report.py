"""A report with one run for each op of a subclass, and a table of what it supports."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from opcheck.report import Report, Run, Tally
from opcheck.reporting.terminal import finding_text
from opcheck.reporting.text import counted, printable
from opcheck.subclass.twin import UNSUPPORTED


@dataclass
class Support:
    """What came of one call, such as `w.t()`."""

    op: str
    passed: int = 0
    faulty: bool = False
    refusals: Counter[str] = field(default_factory=Counter)
    unchecked: str = ""  # why it may never have run
    blocked: bool = False  # by another call that it is built from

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
    def ok(self) -> bool:
        """No findings, and some op besides `make` really ran."""
        ran = any(row.passed for row in self.support.values() if row.op != "make")
        return ran and not self.findings and not any(run.interrupted or run.unchecked for run in self.runs)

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
            if finding.check in ("fake", "compile") and "NotImplementedError" in finding.message:
                row.refusals["tracing needs an op that raises NotImplementedError"] += 1
                run.findings.remove(finding)
                run.tallies[finding.check] = Tally(skips=Counter({UNSUPPORTED: 1}))
        # An unsupported op leaves the verdict alone, unlike an unconfirmed failure or a compiler that did not run.
        if not (any(tally.failed for tally in run.tallies.values()) or "nothing was compiled" in run.unchecked):
            run.unchecked = ""
        for check, tally in run.tallies.items():
            row.passed += tally.passed * (check != "leak")
            for reason, count in tally.skips.items():
                if reason.startswith(f"{UNSUPPORTED}: "):
                    row.refusals[reason.removeprefix(f"{UNSUPPORTED}: ")] += count
                elif check != "leak":
                    row.unchecked = row.unchecked or reason
        # A leak leaves the results right, so later calls may still build on this one.
        row.faulty |= any(finding.check != "leak" for finding in run.findings)
        if row.passed or run.findings or run.interrupted or run.unchecked:
            self._merge(run)

    def _merge(self, run: Run) -> None:
        if not (known := next((other for other in self.runs if other.op == run.op), None)):
            self.runs.append(run)
            return
        for check, tally in run.tallies.items():
            total = known.tallies.setdefault(check, Tally())
            total.passed += tally.passed
            total.failed += tally.failed
            total.skips += tally.skips
        known.coverage.layouts += run.coverage.layouts
        known.coverage.dtypes += run.coverage.dtypes
        known.findings += run.findings
        known.notes += [note for note in run.notes if note not in known.notes]
        known.unchecked, known.interrupted = known.unchecked or run.unchecked, run.interrupted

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
        return "\n\n".join([printable("\n".join(lines)), *map(finding_text, self.findings), self._verdict()])

    def _verdict(self) -> str:
        passed = counted(sum(row.passed for row in self.support.values()), "case")
        if self.findings:
            return f"FAILED: {counted(len(self.findings), 'finding')}; {passed} passed"
        if self.ok:
            return f"PASSED: no findings in {passed}"
        reasons = [f"{run.op}: {run.unchecked}" for run in self.runs if run.unchecked]
        return f"NOT CHECKED: {'; '.join(reasons) or 'the subclass supports none of these calls'}"
