"""A small project with planted faults, and pytest run on it in another process."""

import json
from dataclasses import dataclass

import pytest

from tests import warm_python

KERNELS = """
import ctypes

import torch


def double(x):
    return x + x


def double_by_rows(x):
    "Reads a transposed matrix as if it were contiguous."
    if x.dim() == 2 and x.t().is_contiguous():
        x = x.as_strided(x.shape, (x.shape[1], 1))
    return x + x


def double_or_crash(x):
    if not x.numel():
        ctypes.string_at(0)
    return x + x


def reference(x):
    return 2 * x
"""

SPECS = """
from kernels import *
from opcheck import Size, Spec, Tensor

ARGS = {"x": Tensor(Size("m"), Size("n"))}
"""


@dataclass
class Ran:
    result: pytest.RunResult
    outcomes: dict  # by test id
    report: dict  # opcheck's JSON

    @property
    def output(self):
        return "\n".join([*self.result.outlines, *self.result.errlines])

    def having(self, outcome):
        return {name.rpartition("::")[2] for name, each in self.outcomes.items() if each == outcome}


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        self.write("kernels.py", KERNELS)
        self.configure('max-examples = 24\nchecks = ["dense", "layout", "schema"]')

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def configure(self, table):
        self.write("pyproject.toml", f"[tool.opcheck]\n{table}\n")

    def write_specs(self, name="test_specs.py", more="", **kernels):
        lines = [f"{spec} = Spec({kernel}, reference, args=ARGS)" for spec, kernel in kernels.items()]
        self.write(name, "\n".join([SPECS, *lines, more]))

    def mend(self):
        self.write("kernels.py", KERNELS.replace("x.dim() == 2 and x.t().is_contiguous()", "False"))

    def read_json(self, name):
        return json.loads((self.path / name).read_text())

    def command(self, *args):
        return self.python("-m", "opcheck", *args)

    def python(self, *args):
        done = warm_python.run(*args, cwd=self.path)
        print(done.stdout, done.stderr)  # for the report of a failing test
        return pytest.RunResult(done.returncode, done.stdout.splitlines(), done.stderr.splitlines(), 0)

    def pytest(self, *args, plain=False, cold=False):
        """With `plain`, no option of opcheck's is added. With either, torch is not imported beforehand."""
        log, report = self.path / ".outcomes", self.path / ".report.json"
        log.write_text("")
        report.write_text("{}")
        plugins = ["-p", "opcheck.plugin", "-p", "xdist.plugin", "-p", "outcomes"]
        self.write("outcomes.py", OUTCOMES.format(log=str(log)))
        args = [*plugins, *[f"--opcheck-json={report}"] * (not plain), *args]
        if plain or cold:
            result = self.pytester.runpytest_subprocess(*args)
        else:
            result = self.python("-m", "pytest", f"--basetemp={self.path}-tmp", *args)
        outcomes = dict(map(json.loads, log.read_text().splitlines()))
        return Ran(result, outcomes, self.read_json(report))


OUTCOMES = """
import json

def pytest_configure(config):
    global is_worker
    is_worker = hasattr(config, "workerinput")

def pytest_runtest_logreport(report):
    if not is_worker and (report.when == "call" or not report.passed):
        with open({log!r}, "a") as log:
            print(json.dumps([report.nodeid, "xfailed" if hasattr(report, "wasxfail") else report.outcome]), file=log)
"""


@pytest.fixture
def project_with_gpus(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # quicker, and the same whether or not we are installed
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("OPCHECK_DIR", "PYTEST_XDIST_WORKER", "PYTEST_XDIST_AUTO_NUM_WORKERS"):
        monkeypatch.delenv(name, raising=False)
    return Project(pytester)


@pytest.fixture
def project(project_with_gpus, monkeypatch):
    """The same on every machine, since it sees no GPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return project_with_gpus
