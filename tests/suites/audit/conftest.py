import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import warm_python
from tests.suites.audit.kernelbench import PROBLEM


@dataclass
class Audited:
    status: int
    printed: str
    report: dict

    def findings(self, solution):
        return [finding for finding in self.report["findings"] if finding["op"] == solution]

    def run(self, solution):
        [run] = [run for run in self.report["runs"] if run["op"] == solution]
        return run

    def row(self, solution):
        [row] = [line for line in self.printed.splitlines() if line.startswith(f"{solution} ")]
        return " ".join(row.split()[1:])


@pytest.fixture(autouse=True)
def interpreted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPCHECK_DIR", raising=False)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def python():
    return warm_python.run


@pytest.fixture
def audit(python):
    def run(*options, problem=PROBLEM, **solutions):
        Path("solutions").mkdir(exist_ok=True)
        for name, text in solutions.items():
            Path("solutions", f"{name}.py").write_text(text)
        if problem:
            Path("problem.py").write_text(problem)
            options = (*options, "--problem", "problem.py")
        done = python("-m", "opcheck", "audit", "solutions", "--json", "report.json", "--max-examples", 20, *options)
        print(done.stdout, done.stderr)
        return Audited(done.returncode, done.stdout + done.stderr, json.loads(Path("report.json").read_text()))

    return run
