"""The controller's side: gathering runs from test reports, and closing with one summary and the report files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from opcheck.errors import Interrupted, UsageError
from opcheck.plugin import delivery, options
from opcheck.project import known
from opcheck.report.digest import Digest, FindingDigest, RunDigest, TallyDigest
from opcheck.report.formats import FORMATS, checked_paths, void_old_reports, write_reports
from opcheck.report.text import STALE, headline, verdict
from opcheck.support.files import require_writable, write_atomically
from opcheck.support.text import commands, printable, shown_path

Line = tuple[str, str]  # text, and one of the terminal reporter's styles
SHOWN_OPS = 30  # with more, only -v lists those that passed


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.parts: list[tuple[str, RunDigest]] = []  # with the id of the test that sent each
        self.digest = Digest([])
        self.closing: list[Line] = []
        with options.as_usage_error():
            self.files = checked_paths({kind: getattr(config.option, f"opcheck_{kind}") for kind in FORMATS})
            if not config.option.collectonly:
                void_old_reports(self.files)
            self.project = options.project(config)
            if config.option.opcheck_write_known:
                require_writable(self.project.path)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        spec = getattr(getattr(getattr(report, "node", None), "gateway", None), "spec", None)
        remote = spec is not None and (not spec.popen or spec.chdir)
        for run in delivery.attached(report):
            for finding in run.findings:
                if not run.replayed and (remote or not all(Path(path).exists() for path in finding.files)):
                    _bring_here(finding, self.project.folder)
            self.parts.append((report.nodeid, run))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """The test that was running sends no report."""
        if isinstance(excinfo.value, Interrupted):
            from opcheck.report.digesting import digest_of

            self.parts += [("", digest_of(run)) for run in excinfo.value.report.runs]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.config.option.collectonly:
            return
        runs = _whole_runs(self.parts)
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and runs and all(run.ok for run in runs):
            runs[-1].interrupted = True  # or the reports would call half a run a pass
        self.digest = Digest(runs, known.stale(self.project.known_failures, runs))
        try:
            write_reports(self.digest, self.files)
            self.closing += [(f"Wrote {shown_path(path)}.", "") for path in self.files.values()]
            if self.config.option.opcheck_write_known:
                self.closing.append((known.write(self.project.path, self.digest.findings), ""))
        except UsageError as error:
            self.closing.append((f"opcheck: {error}", "red"))
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if lines := [*(self._lines() if self.digest.runs else ()), *self.closing]:
            terminalreporter.section("opcheck")
        for text, style in lines:
            terminalreporter.line(printable(text), **{style: True} if style else {})

    def _lines(self) -> Iterator[Line]:
        digest, verbosity = self.digest, self.config.option.verbose
        ops = digest.by_op()
        for (op, device), runs in ops.items():
            if verbosity > 0 or (verbosity == 0 and len(ops) <= SHOWN_OPS):
                total = sum((tally for run in runs for tally in run.tallies.values()), TallyDigest())
                seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
                yield f"{op} on {device}, seed {seeds}: {total}", ""
        yield from ((f"Limit: {line}", "yellow") for line in digest.limit_lines)
        yield from ((f"Assumption: {each.message}", "yellow") for each in digest.assumptions)
        for finding in digest.findings:
            yield f"[{finding.check}] {finding.op} on {finding.device}: {headline(finding)}", "red"
            yield from (
                (f"  {label:<7} {command}", "") for label, command in commands(finding.case, finding.script).items()
            )
        for text in dict.fromkeys(f"[{f.check}] {f.op} on {f.device}: {f.known}" for f in digest.known):
            yield f"Known failure: {text}", "yellow"
        for entry in digest.stale:
            yield f"Stale: {entry}\n  {STALE}.", "yellow"
        if self._is_whole_suite() and (untried := {e.op for e in self.project.known_failures} - {op for op, _ in ops}):
            yield f"Known failures name ops that did not run: {', '.join(sorted(untried))}", "yellow"
        yield verdict(digest), "green" if digest.ok else "red"

    def _is_whole_suite(self) -> bool:
        narrowed = any(self.config.getoption(name, None) for name in ("keyword", "markexpr", "lf", "maxfail"))
        return not narrowed and self.config.args_source != self.config.ArgsSource.ARGS


def _whole_runs(parts: list[tuple[str, RunDigest]]) -> list[RunDigest]:
    """The items' parts of each search put together, in an order that does not depend on the workers."""
    runs: dict[tuple[str, str, str], RunDigest] = {}
    for _, part in sorted(parts, key=lambda each: each[0]):
        key = part.origin, part.op, part.device
        runs[key] = runs[key].joined(part) if key in runs else part
    return list(runs.values())


def _bring_here(finding: FindingDigest, folder: Path) -> None:
    """Save a remote worker's files on this machine, which is where CI will look for them."""
    local = {path: str(folder / Path(path).name) for path in finding.files}
    with contextlib.suppress(OSError):  # the reports still have the finding and its script
        for path, text in finding.files.items():
            write_atomically(Path(local[path]), text)
        finding.case, finding.script = (local.get(path or "", path) for path in (finding.case, finding.script))
        finding.files = {local[path]: text for path, text in finding.files.items()}
