"""Around each test: options reach `opcheck.check`, and what was found leaves inside the test's report."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from opcheck.errors import ConformanceError, UsageError
from opcheck.plugin import options
from opcheck.project.host import Host, hosting
from opcheck.report import digest
from opcheck.report.digest import RunDigest
from opcheck.report.text import headline
from opcheck.support.text import printable

_HOST = pytest.StashKey[Host]()
_OUTBOX = pytest.StashKey[list[RunDigest]]()


def send(item: pytest.Item, run: RunDigest) -> None:
    item.stash.setdefault(_OUTBOX, []).append(run)


def attach(report: pytest.TestReport, runs: list[RunDigest]) -> None:
    """xdist carries a report's own attributes to the controller."""
    report.opcheck_runs = digest.dumps(runs)  # type: ignore[attr-defined]


def attached(report: pytest.TestReport) -> list[RunDigest]:
    return digest.loads(report.opcheck_runs) if hasattr(report, "opcheck_runs") else []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with hosting(item.stash.setdefault(_HOST, Host(options.project(item.config)))):
        return (yield)


@pytest.hookimpl(wrapper=True)  # so that it comes before any skip
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if item.config.option.opcheck_require_gpu:
        _require_gpu(item.session)
    if _HOST in item.stash and item.get_closest_marker("opcheck"):
        try:
            item.stash[_HOST].config = options.for_node(item)
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return (yield)


def _require_gpu(session: pytest.Session) -> None:
    """Asked where the tests run: the controller of remote workers needs no GPU."""
    import torch

    if not torch.cuda.is_available():  # unlike a count of devices, it notices a driver that is too old
        session.shouldfail = f"--opcheck-require-gpu: torch {torch.__version__} sees no GPU"
        pytest.fail(session.shouldfail, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    runs, item.stash[_OUTBOX] = item.stash.get(_OUTBOX, []), []
    if _HOST in item.stash and item.stash[_HOST].reports:
        runs += _checks_made(item, report)
    if not runs:
        return report
    attach(report, runs)
    findings = [finding for run in runs for finding in run.findings]
    if report.passed and report.when == "call" and findings:
        report.outcome = "skipped"  # with `wasxfail`, this is how pytest spells an expected failure
        report.wasxfail = printable("known failure: " + "; ".join(dict.fromkeys(f.known for f in findings)))
    new = next((finding for finding in findings if not finding.known), None)
    crash = getattr(report.longrepr, "reprcrash", None)
    if new and crash and call.excinfo and call.excinfo.errisinstance((ConformanceError, pytest.fail.Exception)):
        crash.message = printable(f"[{new.check}] {new.op}: {headline(new)}")  # the line in the short summary
    return report


def _checks_made(item: pytest.Item, report: pytest.TestReport) -> list[RunDigest]:
    from opcheck.report.digesting import digest_of

    made, item.stash[_HOST].reports = item.stash[_HOST].reports, []
    # A test that passes on a bad verdict expected it, as with pytest.raises, so that is no finding of this run.
    runs = [run for each in made if each.ok or report.failed for run in each.runs]
    return [digest_of(run, f"{item.nodeid} ({n})" if len(runs) > 1 else item.nodeid) for n, run in enumerate(runs, 1)]
