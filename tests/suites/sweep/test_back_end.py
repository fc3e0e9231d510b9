"""A back end on the CPU, against torch's own kernels there."""

import json
from pathlib import Path

import pytest

from tests import warm_python

pytestmark = pytest.mark.slow

BACK_END = """
import os
import numpy, torch
from torch.utils._python_dispatch import TorchDispatchMode

library = torch.library.Library("aten", "IMPL")
is_broken = not os.environ.get("MENDED")


def by_numpy(function):
    return lambda x: torch.from_numpy(numpy.asarray(function(x.numpy())))


def tanh(x):  # overflows
    return (numpy.exp(2 * x) - 1) / (numpy.exp(2 * x) + 1) if is_broken else numpy.tanh(x)


def cos(x):  # has one block
    result = numpy.array(numpy.cos(x), order="C")
    result.reshape(-1)[4096 if is_broken else result.size :] = 0
    return result


def sin(x):  # ignores strides
    return by_numpy(numpy.sin)(x.as_strided((x.numel(),), (1,)).view(x.shape) if is_broken else x)


def atan(x):
    assert x.is_contiguous(), "contiguous only"
    return by_numpy(numpy.arctan)(x)


def enable():
    kernels = {"tanh": by_numpy(tanh), "cos": by_numpy(cos), "sin": sin, "atan": atan, "neg": by_numpy(numpy.negative)}
    kernels["abs"] = by_numpy(lambda x: numpy.abs(x) * 0)  # which every comparison calls
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CPU")


class WrongSine(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.ops.aten.sin.default else func)(*args, **kwargs or {})


def nothing():
    pass
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("back_end.py").write_text(BACK_END)
    command = "-m", "opcheck", "sweep", "aten", "--against", "cpu", "--jobs", 1, "--json", "report.json"
    return lambda *more: warm_python.run(*command, *more)


def findings():
    return {finding["op"]: finding for finding in json.loads(Path("report.json").read_text())["findings"]}


def test_faults_of_values_sizes_and_layouts_are_found_and_what_was_reached_is_listed(sweep, monkeypatch):
    done = sweep("--setup", "back_end:enable", "--ops", "tanh", "cos", "sin", "abs", "atan", "neg", "exp")
    assert done.returncode == 1, done.stdout + done.stderr
    checks = {op: finding["check"] for op, finding in findings().items()}
    assert checks == {"tanh": "dense", "cos": "dense", "sin": "layout", "abs": "dense"}
    assert "6 entries reached 6 ops of the back end:\n  aten::abs, aten::atan," in done.stdout
    assert "1 entry did not reach the back end:\n  exp" in done.stdout and "contiguous only" in done.stdout
    tanh = findings()["tanh"]
    alone = "import runpy, sys; sys.modules['opcheck'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert "AssertionError" in warm_python.run("-c", alone, tanh["script"]).stderr
    assert warm_python.run("-m", "opcheck", "replay", tanh["case"]).returncode == 1
    monkeypatch.setenv("MENDED", "1")
    assert warm_python.run("-c", alone, tanh["script"]).returncode == 0


def test_a_dispatch_mode_is_a_back_end_too(sweep):
    done = sweep("--setup", "back_end:WrongSine", "--ops", "sin", "neg")
    assert [*findings()] == ["sin"] and "1 entry passed" in done.stdout


def test_a_setup_that_cannot_be_seen_to_do_anything_gets_a_note(sweep):
    done = warm_python.run("-m", "opcheck", "sweep", "aten", "--setup", "back_end:nothing", "--ops", "neg", "--jobs", 1)
    assert done.returncode == 0 and "nothing shows which calls reach its back end" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--setup", "back_end"], "MODULE:FUNCTION"),
        (["--setup", "back_end:enabel"], "has no attribute 'enabel'"),
        (["--setup", "back_end:nothing"], "cannot be turned off"),
        (["--setup", "back_end:enable"], "NOT CHECKED"),
        ([], "held against itself"),
    ],
)
def test_a_sweep_that_would_check_nothing_says_why(sweep, options, words):
    done = sweep(*options, "--ops", "exp")
    assert done.returncode == 2 and words in done.stdout + done.stderr
