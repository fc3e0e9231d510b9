import importlib
import sys

import pytest
import torch

import opcheck
from opcheck.project.config import Config
from opcheck.project.host import Host, hosting

PACKAGE = """
import functools
import torch

def _flat(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape) if 0 not in x.stride() else x

def _logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@_logged
def shift(x, by=None):
    return inner(x) if by is None else inner(x) + by

def inner(x):
    return x + 1

def forgotten(x):
    return x

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * _flat(x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * inner(gradient) - 2

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(8))

    def forward(self, x):
        return x * self.weight
"""
QUICK = {"max_examples": 20, "checks": ["dense", "layout"], "raise_exception": False}


@pytest.fixture
def kernels(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "kernels", raising=False)  # transformers imports a package of that name
    (project / "kernels").mkdir()
    (project / "kernels/__init__.py").write_text("from kernels.ops import shift")
    (project / "kernels/ops.py").write_text(PACKAGE)
    sys.path.insert(0, str(project))
    yield importlib.import_module("kernels.ops")
    del sys.modules["kernels"], sys.modules["kernels.ops"]


def test_the_outermost_calls_under_their_own_names(kernels):
    shift, before = kernels.shift, dict(vars(kernels))
    with opcheck.record("kernels") as recording:
        x = torch.randn(4, 8, requires_grad=True)
        kernels.Scale()(kernels.Double.apply(shift(x))).sum().backward()
    assert vars(kernels) == before and sys.getprofile() is None
    report = recording.check(**QUICK)
    assert [run.op for run in report.runs] == ["kernels.ops.shift", "kernels.ops.Double", "kernels.ops.Scale"]
    assert [finding.op for finding in report.findings] == ["kernels.ops.Double"]
    assert report.uncalled == ["kernels.ops.forgotten"] and "kernels.ops.Scale   passes" in str(report)


def test_calls_that_differ_are_examples_and_one_that_raises_is_none(kernels):
    with opcheck.record(kernels.shift) as recording:
        kernels.shift(torch.randn(4))
        kernels.shift(torch.randn(4), torch.randn(4))
        kernels.inner(torch.randn(4))
        with pytest.raises(RuntimeError):
            kernels.shift(torch.randn(4, 2), torch.randn(3))
    assert [len(call.arguments()[0]) for call in recording.calls["kernels.ops.shift"].kept] == [1, 2]
    assert len(recording.check(**QUICK).runs) == 1


def test_a_reference_by_any_name_of_the_op(kernels, project):
    (project / "trusted.py").write_text("def shift(x):\n    return x + 2")
    (project / "pyproject.toml").write_text('[tool.opcheck.references]\n"kernels.shift" = "trusted:shift"')
    with opcheck.record(kernels) as recording:
        kernels.shift(torch.randn(4))
    with hosting(Host(Config.load(project))):
        assert recording.check(**QUICK).findings[0].check == "dense"


def test_a_call_that_is_too_large_is_not_kept(kernels, monkeypatch):
    monkeypatch.setattr("opcheck.suites.record.calls.LARGEST_CALL", 100)
    with opcheck.record("kernels") as recording:
        kernels.shift(torch.randn(100))
    assert "there is room for" in recording.check(**QUICK).runs[0].unchecked


def test_nothing_recorded_is_an_error(kernels):
    with opcheck.record("kernels") as recording:
        pass
    with pytest.raises(opcheck.UsageError, match="nothing was recorded"):
        recording.check()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_a_package_under_pytest(kernels, project, python, workers):
    tests = "import torch\nfrom kernels.ops import Double, shift\n"
    tests += "def test_one(): shift(torch.randn(4))\ndef test_two(): Double.apply(torch.randn(4, 8))\n"
    (project / "test_kernels.py").write_text(tests)
    done = python("-m", "pytest", "--opcheck-record=kernels", "--opcheck-max-examples=20", *workers)
    assert "1 failed, 3 passed" in done.stdout and "kernels.ops.Double  FAILS [layout]" in done.stdout, done.stdout
    assert "kernels.ops.forgotten" in done.stdout
