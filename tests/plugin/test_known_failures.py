"""Known failures: matching, going stale, and being written."""

import importlib
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opcheck import OneOf, Spec, UsageError
from opcheck.model.findings import Run
from opcheck.project import known, pyproject, schema
from opcheck.project.config import Config
from opcheck.project.known import KnownFailure
from opcheck.report.digest import RunDigest, TallyDigest

CHECKING = """
import pytest
import opcheck


@pytest.mark.parametrize("rows", [3, 8])
def test_inferred(rows):
    opcheck.check(double_by_rows, (torch.ones(rows, 4),), reference=reference)
"""


@pytest.mark.slow
def test_from_written_to_stale(project):
    project.write_specs(more=CHECKING, strided="double_by_rows")
    before = (project.path / "pyproject.toml").read_text()
    assert "Added 2 known failures to pyproject.toml." in project.pytest("--opcheck-write-known").output
    assert (project.path / "pyproject.toml").read_text().startswith(before)

    accepted = project.pytest("--opcheck-seed=11", "--opcheck-write-known")
    assert accepted.result.ret == 0
    assert accepted.having("xfailed") >= {"strided[layout-cpu]", "test_inferred[3]", "test_inferred[8]"}
    assert "Added 0 known failures" in accepted.output
    assert accepted.report["stale"] == []

    # Now both ops are wrong in another way, and right about strides.
    project.write_specs(
        more="def wide(x):\n    return x + x + (x.shape[1] > 16)\nstrided = Spec(wide, reference, args=ARGS)\n"
        + CHECKING.replace("double_by_rows,", "double,").replace("=reference", "=reference, name='double_by_rows'")
    )
    pyproject.append(project.path / "pyproject.toml", known.KEY, [ENTRY])
    changed = project.pytest()
    assert "Known failures name ops that did not run: my::op" in changed.output
    assert changed.having("failed") == {"strided[dense-cpu]"}
    assert len(changed.report["stale"]) == 2
    assert "Stale: [layout] double_by_rows on cpu" in changed.output


@pytest.mark.slow
def test_the_command_line_and_plain_python_honour_them(project):
    project.write_specs(strided="double_by_rows")
    assert project.command("run", "test_specs.py", "--write-known").ret == 1
    accepted = project.command("run", "test_specs.py", "--seed", "3", "--junit", "junit.xml", "--html", "page.html")
    assert accepted.ret == 0
    accepted.stdout.fnmatch_lines(["Known failure: [[]layout] strided: *", "PASSED: no new findings*; 1 known failure"])
    assert 'failures="0"' in (project.path / "junit.xml").read_text()
    assert "Known failure" in (project.path / "page.html").read_text()
    script = """
import opcheck
from kernels import *
for op in (double_by_rows, double):
    report = opcheck.check(op, (torch.ones(3, 4),), name="strided")
    print(report.ok, len(report.known), len(report.stale))
"""
    assert project.pytester.runpython_c(script).outlines == ["True 1 0", "True 0 1"]


FINDING = {"op": "my::op", "check": "dense", "kind": "values", "device": "cuda:1", "families": ["dtype", "values"]}
FINDING |= {"cause": "dtype"}
ENTRY = {"op": "my::op", "check": "dense", "reason": "why"}


def entry_of(table):
    return KnownFailure(**schema.read(schema.KnownFailureTable, table))


@pytest.mark.parametrize(
    ("narrower", "matches"),
    [
        ({}, True),
        ({"op": "my::op2"}, False),
        ({"check": "grad"}, False),
        ({"device": "cuda"}, True),
        ({"device": "cuda:0"}, False),
        ({"device": "cpu"}, False),
        ({"torch": "2.13"}, True),
        ({"torch": "2.1"}, False),
        ({"torch": ">=2.13"}, True),
        ({"torch": ">=2.11, <2.13"}, False),
        ({"kind": "values"}, True),
        ({"kind": "crash"}, False),
        ({"depends-on": ["values"]}, True),
        ({"depends-on": ["size"]}, False),
    ],
)
def test_each_field_narrows_an_entry(narrower, matches):
    finding = SimpleNamespace(**FINDING)
    assert entry_of(ENTRY | narrower).matches(finding, "2.13.0a0+git1f2e3d") == matches


def test_a_fault_with_no_condition_is_not_the_one_that_had_some():
    entry = entry_of(ENTRY | {"depends-on": "values"})
    assert not entry.matches(SimpleNamespace(**FINDING | {"families": []}), "2.13")
    assert entry.matches(SimpleNamespace(**FINDING | {"families": None}), "2.13")  # a replay does not work them out


def test_only_a_search_that_could_have_met_an_entry_makes_it_stale():
    entries = [entry_of(ENTRY | {"device": "cuda"})]
    clean = RunDigest("my::op", "cuda", 0, "2.13", tallies={"dense": TallyDigest(passed=5)})
    assert known.stale(entries, [clean]) == ["[dense] my::op on cuda: why"]
    assert not known.stale(entries, [clean, replace(clean, findings=[SimpleNamespace(**FINDING)])])
    for other in (
        {"device": "cpu"},
        {"op": "x"},
        {"replayed": True},
        {"cut_short": True},
        {"interrupted": True},
        {"tallies": {}},
    ):
        assert not known.stale(entries, [replace(clean, **other)])


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"depends-on": ["layout", "eps"]}, None),
        ({"depends-on": "layuot"}, "unknown depends-on 'layuot'. Did you mean 'layout'?"),
        ({"check": "finite"}, "unknown check 'finite'"),
    ],
)
def test_a_run_names_what_only_it_can_tell_is_misspelt(change, note):
    run = Run(Spec(print, args={"eps": OneOf(0.1, 0.0)}, name="my::op"), "cpu", 0)
    known.set_apart(run, [entry_of(ENTRY | change)])
    assert note in run.notes[0] if note else not run.notes


OLD = 'op = "old"\ncheck = "grad"\nreason = "r"\n'
INLINE = '{ op = "old", check = "grad", reason = "r" }'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "\ufeff# mine\n[project]\n\tname   =  'x'  # no newline follows",
        "[tool.opcheck]\nseed = 1\n\n[tool.ruff]\nline-length = 99\n",
        f"[[tool.opcheck.known-failures]]\n{OLD}[tool.other]\n",
        f"[[tool.opcheck.known_failures]]\n{OLD}",
        f"# known-failures = [ is below\n[tool.opcheck]\nknown-failures = [{INLINE}]  # mine\n",
        "[tool]\nopcheck.known-failures = []\n",
        "[tool]\nopcheck.seed = 1\n",
    ],
)
def test_writing_keeps_every_byte(tmp_path, text, newline):
    path, before = tmp_path / "pyproject.toml", text.replace("\n", newline).encode()
    path.write_bytes(before)
    path.chmod(0o640)
    pyproject.append(path, known.KEY, [ENTRY | {"depends-on": ["layout"]}])
    after = path.read_bytes()
    assert any(after.startswith(before[:cut]) and after.endswith(before[cut:]) for cut in range(len(before) + 1))
    assert after.count(b"\r\n") == (after.count(b"\n") if b"\r\n" in before else 0)
    assert path.stat().st_mode & 0o777 == 0o640
    assert {entry.op for entry in Config.load(tmp_path).known_failures} == {"my::op", *["old"] * ("old" in text)}


def test_a_file_that_cannot_take_entries_is_left_alone(tmp_path):
    (path := tmp_path / "pyproject.toml").write_text(text := "[tool]\nopcheck = { seed = 1 }\n")
    with pytest.raises(UsageError, match=r'(?s)Add these.*op = "my::op"'):
        pyproject.append(path, known.KEY, [ENTRY])
    assert path.read_text() == text


@given(name=st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from('"\\\n\x7f[]')))
def test_any_name_stays_text(tmp_path, name):
    (path := tmp_path / "pyproject.toml").unlink(missing_ok=True)
    pyproject.append(path, known.KEY, [{"op": name}])
    assert tomllib.loads(path.read_text(encoding="utf-8")) == {"tool": {"opcheck": {known.KEY: [{"op": name}]}}}


def test_the_checks_of_an_audit_are_no_misspelling():
    importlib.import_module("opcheck.suites.audit")
    run = Run(Spec(print, args={"eps": OneOf(0.1, 0.0)}, name="my::op"), "cpu", 0)
    assert not known.set_apart(run, [entry_of(ENTRY | {"check": "problem"})]).notes
