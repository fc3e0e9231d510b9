"""The report for CI servers: a test suite for each op and device, and a test case for each check."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from opcheck.report.digest import Digest, RunDigest
from opcheck.report.text import STALE
from opcheck.support.text import printable

_TAGS = {"failed": "failure", "unchecked": "error", "known": "skipped", "skipped": "skipped"}
_PREFIXES = {"unchecked": "not checked: ", "known": "known failure: "}


def junit_text(digest: Digest) -> str:
    root = _element("testsuites", name="opcheck")
    for (op, device), runs in digest.by_op().items():
        suite = _element("testsuite", name=f"{op} on {device}")
        for number, run in enumerate(runs, 1):
            suite.extend(_cases(run, f" ({run.origin or number})" if len(runs) > 1 else ""))
        root.append(_counted(suite))
    if digest.stale:
        suite = _element("testsuite", name="stale known failures")
        for entry in digest.stale:
            suite.append(_case("stale known failures", entry, _element("skipped", message=STALE)))
        root.append(_counted(suite))
    del _counted(root).attrib["skipped"]  # junit-10.xsd allows it on a suite only
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _cases(run: RunDigest, suffix: str) -> Iterator[Element]:
    outcomes = {check: run.outcome(check) for check in run.tallies}
    if not run.ok and all(status not in ("failed", "unchecked") for status, _ in outcomes.values()):
        outcomes["run"] = "unchecked", run.unchecked or "nothing ran"  # or a server would show it as green
    for check, (status, detail) in outcomes.items():
        case = _case(run.op, f"{check}-{run.device}{suffix}")
        if status in _TAGS:
            message = _PREFIXES.get(status, "") + detail.partition("\n")[0]
            case.append(_element(_TAGS[status], detail, message=message))
        if check in run.tallies:
            case.append(_element("system-out", f"seed {run.seed}: {run.tallies[check]}"))
        yield case
    for word, remarks in (("limit", run.limits), ("assumption", run.assumptions)):
        for number, remark in enumerate(remarks, 1):
            skipped = _element("skipped", remark.message, message=f"{word}: {remark.message}")
            yield _case(run.op, f"{word}-{number}-{run.device}{suffix}", skipped)


def _case(classname: str, name: str, *children: Element) -> Element:
    case = _element("testcase", classname=classname, name=name)
    case.extend(children)
    return case


def _counted(parent: Element) -> Element:
    for count, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        parent.set(count, str(len(parent.findall(f".//{tag}"))))
    return parent


def _element(tag: str, text: str = "", **attributes: str) -> Element:
    """XML has no way to hold most control characters, so they are spelt out."""
    element = Element(tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(text) or None
    return element
