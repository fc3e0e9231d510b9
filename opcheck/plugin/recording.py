"""`--opcheck-record`: each process searches around the calls that its tests made, and the controller reports."""

from __future__ import annotations

import functools
import json
import pkgutil
import sys
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import pytest

from opcheck.errors import UsageError, unknown
from opcheck.plugin import delivery, options
from opcheck.project.host import Host, hosting
from opcheck.report import digest
from opcheck.report.digest import RunDigest
from opcheck.support.text import printable

if TYPE_CHECKING:
    from opcheck.plugin.recorder import Recorder

WHY_NOT_ATEN = (
    "aten cannot be recorded: torch.add and its like go straight to C++, past the torch.ops objects at which calls"
    " are noted. Use `opcheck sweep aten`, with --setup for a back end"
)


@dataclass
class Harvest:
    """What one process has to tell. It is plain data, since a worker sends it when it ends."""

    namespaces: list[str]  # all that there are, to suggest one for a misspelt name
    defined: list[str]
    runs: dict[str, str] = field(default_factory=dict)  # of each op that was called, as digests
    problems: dict[str, str] = field(default_factory=dict)  # why a call could not be searched around


class Recording:
    def __init__(self, config: pytest.Config, namespaces: list[str]) -> None:
        self.config = config
        self.namespaces = list(dict.fromkeys(name.strip() for given in namespaces for name in given.split(",")))
        if "aten" in self.namespaces:
            raise pytest.UsageError(f"opcheck: {WHY_NOT_ATEN}")
        self.project = options.project(config)
        self.harvests: list[Harvest] = []
        self.uncalled: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self.config.option.collectonly:
            return (yield)
        if self.config.pluginmanager.has_plugin("dsession"):
            result = yield
        else:
            from opcheck.plugin.recorder import Recorder

            with (recorder := Recorder(self.namespaces)).listening():
                result = yield
            if not (session.shouldfail or session.shouldstop):
                self.harvests.append(self._search(recorder))
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["opcheck"] = json.dumps([asdict(harvest) for harvest in self.harvests])
        else:
            self._report(session)
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get("opcheck", "[]")
        self.harvests += [Harvest(**fields) for fields in json.loads(sent)]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.uncalled:
            terminalreporter.section("opcheck: ops that no test called", yellow=True)
            terminalreporter.line(printable("\n".join(self.uncalled)))

    def _search(self, recorder: Recorder) -> Harvest:
        from opcheck.api import check
        from opcheck.compat import registered_ops
        from opcheck.report.digesting import digest_of

        registered = registered_ops()
        namespaces = sorted({name.partition("::")[0] for name in registered})
        harvest = Harvest(namespaces, sorted(n for n in registered if n.partition("::")[0] in self.namespaces))
        for name, calls in recorder.calls.items():
            runs = []
            examples = calls.examples() if name in registered else []
            harvest.problems[name] = calls.problem if name in registered else "its test unregistered it"
            for example in examples:
                try:
                    with hosting(Host(self.project)):
                        reference = self._reference_of(name)
                        report = check(example.op, *example.arguments(), reference=reference, raise_exception=False)
                    runs += [digest_of(run, "recorded calls") for run in report.runs]
                except UsageError as error:
                    harvest.problems[name] = str(error)
            harvest.runs[name] = digest.dumps(runs)
        return harvest

    def _reference_of(self, op: str) -> Any:
        """An entry for an op serves each of its overloads that has none."""
        references = self.project.references
        if not (name := references.get(op) or references.get(op.partition(".")[0])):
            return None
        if (root := str(self.project.path.parent)) not in sys.path:
            sys.path.append(root)
        try:
            return pkgutil.resolve_name(name)
        except Exception as error:
            raise UsageError(f"its reference {name} cannot be loaded: {type(error).__name__}: {error}") from None

    def _report(self, session: pytest.Session) -> None:
        """One result for each op, as if it had been a test."""
        defined = {name for harvest in self.harvests for name in harvest.defined}
        called = {name for harvest in self.harvests for name in harvest.runs}
        self.uncalled = sorted(defined - called)
        searched = {name for name in sorted(called) if self._report_op(session, name)}
        ops = {each for name in defined | called for each in (name, name.partition(".")[0])}
        for name in self.project.references.keys() - ops:
            if name.partition("::")[0] in self.namespaces:
                _log(session, name, "failed", f"NOT CHECKED: in references: {unknown('op', name, sorted(ops))}")
        for namespace in self.namespaces:
            if not any(name.startswith(f"{namespace}::") for name in searched):
                why = f"no call of {namespace}'s ops was searched around"
                if not any(name.startswith(f"{namespace}::") for name in defined | called):
                    others = sorted({name for harvest in self.harvests for name in harvest.namespaces})
                    why = str(unknown("namespace", namespace, others)).partition(" Choose")[0]
                _log(session, namespace, "failed", f"NOT CHECKED: {why}")

    def _report_op(self, session: pytest.Session, name: str) -> bool:
        by_device: dict[str, list[RunDigest]] = {}
        for run in (run for harvest in self.harvests for run in digest.loads(harvest.runs.get(name, "[]"))):
            by_device.setdefault(run.device.partition(":")[0], []).append(run)
        runs = [functools.reduce(RunDigest.__add__, alike) for alike in by_device.values()]
        findings = [finding for run in runs for finding in run.findings]
        if new := [finding.text for finding in findings if not finding.known]:
            _log(session, name, "failed", "\n\n".join(new), runs)
        elif unchecked := [run.unchecked or "nothing ran" for run in runs if not run.ok]:
            _log(session, name, "failed", f"NOT CHECKED: {unchecked[0]}", runs)
        elif findings:
            _log(session, name, "skipped", "", runs, wasxfail=printable(f"known failure: {findings[0].known}"))
        elif runs:
            _log(session, name, "passed", "", runs)
        else:
            problem = next(harvest.problems[name] for harvest in self.harvests if name in harvest.problems)
            # Whoever gives an op a reference counts on its being compared.
            has_reference = {name, name.partition(".")[0]} & self.project.references.keys()
            _log(session, name, "failed" if has_reference else "skipped", f"{name} was not searched: {problem}")
        return bool(runs)


def _log(
    session: pytest.Session,
    name: str,
    outcome: Literal["passed", "failed", "skipped"],
    text: str,
    runs: list[RunDigest] | None = None,
    **extra: Any,
) -> None:
    name, text, hook = printable(name), printable(text), session.config.hook
    nodeid, location = f"opcheck-record::{name}", ("opcheck-record", None, name)
    shown = ("opcheck-record", 0, text) if outcome == "skipped" else text or None
    report = pytest.TestReport(nodeid, location, {}, outcome, shown, "call", **extra)
    delivery.attach(report, runs or [])
    session.testscollected += 1
    hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
    hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logreport(report=pytest.TestReport(nodeid, location, {}, "passed", None, "teardown"))
    hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
