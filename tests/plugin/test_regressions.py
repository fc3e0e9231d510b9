"""Committed cases as tests."""

import shutil

import pytest

CHECKING = """
import torch
from kernels import *

import opcheck


def test_inferred():
    opcheck.check(double_by_rows, (torch.ones(3, 4),), reference=reference)
"""


@pytest.mark.slow
def test_cases_follow_the_project_to_another_clone(project, monkeypatch, tmp_path):
    project.write_specs("specs.py", strided="double_by_rows")
    project.write("search.py", CHECKING)
    assert len(project.pytest("specs.py", "search.py").report["findings"]) == 2
    (project.path / ".opcheck").rename(project.path / "saved")
    for case in (project.path / "saved").glob("strided-*.json"):  # as if a GPU had found it, and a user renamed it
        project.write("saved/from_gpu.json", case.read_text().replace('"device": "cpu"', '"device": "cuda:3"'))
        case.unlink()
    project.write("tests/test_other.py", "def test_other(): pass")
    project.configure('regressions = "saved"\n[tool.pytest.ini_options]\ntestpaths = ["tests"]')
    ran = project.pytest()
    assert sorted(ran.outcomes.values()) == ["failed", "failed", "passed"]
    assert ran.outcomes["saved/from_gpu.json::replay[layout-cpu]"] == "failed"

    # The first clone keeps its fault, so the cases pass only if they run the second one's code.
    project.path = shutil.copytree(project.path, tmp_path / "clone", ignore=shutil.ignore_patterns("runpytest-*"))
    monkeypatch.chdir(project.path)
    project.mend()
    assert list(project.pytest().outcomes.values()) == ["passed"] * 3


@pytest.mark.slow
def test_a_case_is_known_by_its_name_and_a_damaged_one_is_an_error(project):
    project.write("cases/scale-dense-0123abcd.json", '{"version": 1, "op": "scale", "check": "de')
    project.write("cases/weights-final-0123abcd.json", '{"version": 1}')
    ran = project.pytest()
    assert ran.result.ret != 0
    assert "scale-dense-0123abcd.json is not a whole JSON case" in ran.output
    assert "weights" not in ran.output


@pytest.mark.slow
def test_an_op_for_gpus_only_is_skipped_elsewhere(project):
    project.write_specs("specs.py", strided="double_by_rows")
    (finding,) = project.pytest("specs.py").report["findings"]
    case = project.path / finding["case"]
    project.write("saved/here.json", case.read_text())
    project.write("saved/there.json", case.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    kernels = (project.path / "kernels.py").read_text()
    project.write("kernels.py", kernels.replace("if x.dim()", "assert x.is_cuda, 'x must be on a GPU'\n    if x.dim()"))
    project.configure('regressions = "saved"')
    assert project.pytest("saved").outcomes == {
        "saved/here.json::replay[layout-cpu]": "failed",
        "saved/there.json::replay[layout-cpu]": "skipped",
    }
