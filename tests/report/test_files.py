"""JSON and JUnit, and how report files are written."""

import json
import os
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from opcheck import Report, UsageError
from opcheck.report import digest
from opcheck.report.formats import checked_paths, write_reports
from opcheck.report.json import json_text
from opcheck.report.junit import junit_text
from opcheck.support.text import printable


def test_json_has_a_row_for_each_op_and_check(report_of, digested):
    report = report_of()
    report.runs.append(report.runs[1])
    document = json.loads(json_text(digested(report)))
    assert (document["version"], document["ok"], len(document["checks"])) == (1, False, 5)
    assert {"op": "shift", "check": "dense", "passed": 200, "failed": 0, "skipped": 0, "skips": {}} in document[
        "checks"
    ]
    (finding,) = document["findings"]
    assert (finding["op"], finding["check"], finding["message"]) == ("scale", "layout", report.findings[0].message)
    assert (finding["case"], finding["script"]) == (str(report.findings[0].case), str(report.findings[0].script))
    assert [each["reason"] for each in document["known"]] == ["the cache is never emptied"]


def test_junit_has_a_test_case_for_each_check(report_of, digested):
    root = ElementTree.fromstring(junit_text(digested(report_of())))
    cases = {(case.get("classname"), case.get("name")): case[0] for case in root.iter("testcase")}
    assert {name: first.tag for name, first in cases.items()} == {
        ("scale", "dense-cpu"): "failure",
        ("scale", "layout-cpu"): "failure",
        ("scale", "leak-cpu"): "skipped",
        ("shift", "dense-cpu"): "system-out",
        ("shift", "sparse-cpu"): "skipped",
        ("stale known failures", "[dense] shift: wrong on NaN"): "skipped",
    }
    assert [root.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["6", "2", "0", None]
    assert sum(int(suite.get("skipped")) for suite in root) == 3
    assert "python -m opcheck replay .opcheck/scale-layout-0123abcd.json" in cases["scale", "layout-cpu"].text


@pytest.mark.parametrize("change", [{"unchecked": "nothing was compiled"}, {"tallies": {}}, {"interrupted": True}])
def test_junit_is_not_green_without_a_verdict(report_of, digested, change):
    run = report_of().runs[1]
    vars(run).update(change)
    assert ElementTree.fromstring(junit_text(digested(Report([run])))).get("errors") != "0"


@given(name=st.text(min_size=1))
@example(name='<a b="c">&amp;]]>\x00\x1b\ud800\ufffe')
def test_any_name_stays_text(report_of, digested, name):
    made = digested(report_of(name, name))
    case = next(ElementTree.fromstring(junit_text(made).encode()).iter("testcase"))
    assert case.get("classname") == printable(name)
    assert json.loads(json_text(made))["findings"][0]["op"] == name
    assert digest.loads(digest.dumps(made.runs).encode("ascii").decode()) == made.runs


def test_a_path_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for paths, message in [
        ({"html": tmp_path}, "it is a folder"),
        ({"junit": tmp_path / "file" / "junit.xml"}, "cannot write"),
        ({"html": tmp_path / "both", "json": tmp_path / "both"}, "cannot both be written"),
    ]:
        with pytest.raises(UsageError, match=message):
            checked_paths(paths)
    assert os.listdir(tmp_path) == ["file"]


def test_a_write_that_fails_leaves_the_old_file_and_the_other_reports(report_of, digested, tmp_path, monkeypatch):
    made, rename = digested(report_of()), os.replace
    files = checked_paths({"html": tmp_path / "out/page.html", "json": tmp_path / "out/report.json", "junit": None})
    files["html"].write_text("old")

    def full_disk(draft, path):
        if path.suffix == ".html":
            raise OSError(28, "No space left on device")
        rename(draft, path)

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(UsageError, match=r"page\.html: No space left"):
        write_reports(made, files)
    assert files["html"].read_text() == "old"
    assert sorted(os.listdir(tmp_path / "out")) == ["page.html", "report.json"]
