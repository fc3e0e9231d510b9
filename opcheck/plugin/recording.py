"""`--opcheck-record`: each process searches around the calls that its tests made, and the controller reports."""

from __future__ import annotations

import functools
import json
import sys
import traceback
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import pytest

from opcheck.errors import UsageError, unknown
from opcheck.plugin import delivery, options
from opcheck.project.host import Host, hosting
from opcheck.report import digest
from opcheck.report.digest import RunDigest
from opcheck.report.text import verdict_table
from opcheck.support.text import printable

if TYPE_CHECKING:
    from opcheck.suites.record import Recording as Calls


@dataclass
class Harvest:
    """What one process has to tell. It is plain data, since a worker sends it when it ends."""

    namespaces: list[str]  # all that there are, to suggest one for a misspelt name
    public_ops: dict[str, bool]  # for each, whether anything called it
    used_references: list[str]  # the keys, and the ops that they serve
    runs: dict[str, str] = field(default_factory=dict)  # of each op that was called, as digests
    problems: dict[str, str] = field(default_factory=dict)  # why a call could not be searched around


class Recording:
    def __init__(self, config: pytest.Config, namespaces: list[str]) -> None:
        self.config = config
        self.namespaces = list(dict.fromkeys(name.strip() for given in namespaces for name in given.split(",")))
        with options.as_usage_error():
            from opcheck.suites.record.targets import Targets

            Targets(self.namespaces)
        self.project = options.project(config)
        self.harvests: list[Harvest] = []
        self.uncalled: list[str] = []
        self.runs: list[RunDigest] = []
        self.unsearched: dict[str, str] = {}  # with the reason

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self.config.option.collectonly:
            return (yield)
        try:
            if self.config.pluginmanager.has_plugin("dsession"):
                return (yield)
            from opcheck.suites.record import record

            with record(*self.namespaces) as calls:
                result = yield
            if not (session.shouldfail or session.shouldstop):
                self._search(calls)
            return result
        finally:  # after Ctrl-C too, for the ops that have been searched
            if hasattr(self.config, "workeroutput"):
                self.config.workeroutput["opcheck"] = json.dumps([asdict(harvest) for harvest in self.harvests])
            elif self.harvests or not sys.exception():
                self._report(session)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get("opcheck", "[]")
        self.harvests += [Harvest(**fields) for fields in json.loads(sent)]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.runs or self.unsearched:
            terminalreporter.section("opcheck: the ops that were recorded")
            terminalreporter.line(printable("\n".join(verdict_table(self.runs, self.unsearched))))
        if self.uncalled:
            terminalreporter.section("opcheck: ops that no test called", yellow=True)
            terminalreporter.line(printable("\n".join(self.uncalled)))

    def _search(self, calls: Calls) -> None:
        from opcheck.compat import registered_ops
        from opcheck.project import known
        from opcheck.report.digesting import digest_of
        from opcheck.suites.record import reference_key
        from opcheck.workers.spares import sharing_spares

        harvest = Harvest(sorted({name.partition("::")[0] for name in registered_ops()}), calls.public_ops, [])
        harvest.runs = dict.fromkeys(calls.calls, "[]")
        harvest.problems = dict.fromkeys(calls.calls, "the run was interrupted")
        self.harvests.append(harvest)
        with hosting(Host(self.project)), sharing_spares():
            for name, recorded in calls.calls.items():
                if key := reference_key(name, recorded.target):
                    harvest.used_references += [key, name]
                try:
                    run = known.set_apart(calls.run_of(name, {}), self.project.known_failures)
                except UsageError as error:
                    harvest.problems[name] = str(error)
                    continue
                except Exception:  # the other ops, and the tests' own results, are not lost with it
                    harvest.problems[name] = f"opcheck itself failed on it\n{traceback.format_exc()}"
                    continue
                if run.tallies:
                    harvest.runs[name] = digest.dumps([digest_of(run, "recorded calls")])
                elif not run.interrupted:
                    harvest.problems[name] = run.unchecked
                if run.interrupted:
                    raise KeyboardInterrupt

    def _report(self, session: pytest.Session) -> None:
        """One result for each op, as if it had been a test."""
        defined = {name for harvest in self.harvests for name in harvest.public_ops}
        called = {name for harvest in self.harvests for name in harvest.runs}
        entered = {name for harvest in self.harvests for name, was_called in harvest.public_ops.items() if was_called}
        self.uncalled = sorted(defined - called - entered)
        searched = {name for name in sorted(called) if self._report_op(session, name)}
        ops = {each for name in defined | called for each in (name, name.partition(".")[0] if "::" in name else name)}
        last_names = {name.rpartition(".")[2] for name in ops if "::" not in name}
        for name in self.project.references.keys() - ops - self._with_references:
            if any(_is_in(name, each) for each in self.namespaces) and name.rpartition(".")[2] not in last_names:
                _log(session, name, "failed", f"NOT CHECKED: in references: {unknown('op', name, sorted(ops))}")
        for namespace in self.namespaces:
            if not any(_is_in(name, namespace) for name in searched):
                why = f"no call of {namespace}'s ops was searched around"
                if not any(_is_in(name, namespace) for name in defined | called):
                    others = sorted({name for harvest in self.harvests for name in harvest.namespaces})
                    why = str(unknown("namespace or package", namespace, others)).partition(" Choose")[0]
                _log(session, namespace, "failed", f"NOT CHECKED: {why}")

    @property
    def _with_references(self) -> set[str]:
        return {name for harvest in self.harvests for name in harvest.used_references}

    def _report_op(self, session: pytest.Session, name: str) -> bool:
        by_device: dict[str, list[RunDigest]] = {}
        for run in (run for harvest in self.harvests for run in digest.loads(harvest.runs.get(name, "[]"))):
            by_device.setdefault(run.device.partition(":")[0], []).append(run)
        runs = [functools.reduce(RunDigest.__add__, alike) for alike in by_device.values()]
        self.runs += runs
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
            self.unsearched[name] = problem
            # Whoever gives an op a reference counts on its being compared.
            has_reference = name in self._with_references
            _log(session, name, "failed" if has_reference else "skipped", f"{name} was not searched: {problem}")
        return bool(runs)


def _is_in(op: str, namespace: str) -> bool:
    return op.startswith((f"{namespace}::", f"{namespace}."))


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
