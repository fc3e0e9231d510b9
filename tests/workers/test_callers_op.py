"""A worker runs the op that the caller has, whether it is forked, imported or sent by value."""

import functools
import importlib
import operator
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import opcheck
from opcheck import Spec, Tensor
from opcheck.engine import Settings, run_spec

IN_PROCESS = "The op ran in this process"
# Otherwise an op that cannot be sent would quietly be forked.
AS_ON_A_GPU = "import opcheck.workers.worker; opcheck.workers.worker.accelerator_started = lambda: True\n"


def in_a_clean_process(op, factor, checks=("dense",)):
    spec = Spec(op, lambda x: x * factor, args={"x": Tensor(3, values=["normal"])})
    with mock.patch("opcheck.workers.worker.accelerator_started", lambda: True):
        return run_spec(spec, Settings(isolation="template", checks=checks, max_examples=2))


@pytest.fixture
def module(project, request):
    def imported(source):
        (project / "configurable.py").write_text(source)
        sys.path.insert(0, str(project))
        request.addfinalizer(lambda: sys.modules.pop("configurable"))
        return importlib.import_module("configurable")

    return imported


LIBRARY = """
import ctypes, dataclasses, torch

FACTOR, TABLE, WEIGHT = 1, {"factor": 1}, torch.randn(())
_library, _loaded = None, False

@dataclasses.dataclass
class Options:
    factor: int = 1
    shared = 1

OPTIONS = Options()

def helper():
    return 1

def load():
    global _library, _loaded
    if not _loaded:
        _library, _loaded = ctypes.CDLL(None), True
    return _library.abs(-1)

def op(x):
    return x * FACTOR * TABLE["factor"] * OPTIONS.factor * Options.shared * helper() * load() * WEIGHT
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [
        torch.clone,
        torch.Tensor.clone,
        torch.ops.aten.clone,
        torch.ops.aten.clone.default,
        operator.pos,
        operator.methodcaller("clone"),
        functools.partial(torch.mul, other=1),
        torch.nn.Sequential(torch.nn.Identity()),
        torch.nn.Identity().forward,
    ],
    ids=lambda op: type(op).__name__,
)
def test_every_sort_of_callable_can_be_sent(op):
    run = in_a_clean_process(op, 1)
    assert run.ok and not run.notes, run.notes


def test_local_code_goes_with_its_decorators():
    @functools.cache
    def power_of_two(exponent):
        return 2 * power_of_two(exponent - 1) if exponent else 1

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * power_of_two(1)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * 2

    run = in_a_clean_process(Double.apply, 2, checks=["dense", "grad"])
    assert run.ok and not run.notes, run.notes


def test_a_custom_op_of_a_module_is_imported(faulty):
    run = in_a_clean_process(faulty.flat_backward, 2)
    assert run.ok and not run.notes, run.notes


def test_what_the_caller_changed_in_a_module_reaches_the_worker(module):
    library = module(LIBRARY)
    library.op(torch.ones(3))
    library.FACTOR, library.TABLE["factor"], library.OPTIONS.factor, library.Options.shared = 2, 3, 5, 7
    library.helper = lambda: 11
    run = in_a_clean_process(library.op, 2 * 3 * 5 * 7 * 11 * library.WEIGHT.item())
    assert run.ok and not run.notes, (run.findings, run.notes)


WITH_A_THREAD = """
import os, pathlib, threading, time
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
with open("imports", "a") as file:
    file.write(".")
    if file.tell() == {fatal}:
        file.close(), os._exit(1)

def op(x):
    return 2 * x
"""


@pytest.mark.parametrize("fatal", [0, 5])
def test_a_module_that_no_fork_survives_is_imported_by_each_worker_even_if_one_dies_of_it(module, fatal):
    spec = Spec(module(WITH_A_THREAD.format(fatal=fatal)).op, args={"x": Tensor(3)})
    with Settings(isolation="template").workers(spec) as workers:
        assert all(workers.start_process().alive for _ in range(6)) and not workers.notes


def test_a_module_that_holds_the_callers_stdout_reaches_the_worker(module, capsys):
    run = in_a_clean_process(module("from sys import stdout\ndef op(x):\n    return 2 * x\n").op, 2)
    assert run.ok and not run.notes, run.notes


REGISTRY = """
import dataclasses, importlib

TABLE, IMPORTED = {}, set()

@dataclasses.dataclass
class Entry:
    function: object

def op(x):
    if "back_end" not in IMPORTED:
        IMPORTED.add(importlib.import_module("back_end").__name__)
    return TABLE["op"].function(x)
"""


def test_a_table_that_a_late_import_has_filled_is_filled_in_the_worker_too(module, project, request):
    back_end = "import configurable\ndef double(x):\n    return 2 * x\n"
    (project / "back_end.py").write_text(f"{back_end}configurable.TABLE['op'] = configurable.Entry(double)\n")
    library = module(REGISTRY)
    library.op(torch.ones(3))
    request.addfinalizer(lambda: sys.modules.pop("back_end"))
    run = in_a_clean_process(library.op, 2)
    assert run.ok and not run.notes, (run.findings, run.notes)


@pytest.mark.gpu
def test_a_pinned_tensor_is_pinned_in_the_worker_too(module):
    library = module(
        "import torch\n"
        "STAGING, LAZY = torch.nn.Parameter(torch.ones(4, pin_memory=True)), None\n"
        "def op(x):\n"
        "    assert STAGING.is_pinned() and LAZY.is_pinned() and LAZY.stride() == (2,)\n"
        "    return x * LAZY[1] * STAGING[0].item()\n"
    )
    library.LAZY = torch.arange(6.0).pin_memory()[1::2]
    run = in_a_clean_process(library.op, 3)
    assert run.ok and not run.notes, run.findings


def test_a_file_that_was_edited_since_its_import_is_not_what_runs(module, project):
    library = module("def op(x):\n    return x * 2\n")
    (project / "configurable.py").write_text("def op(x):\n    return x * 300\n")
    run = in_a_clean_process(library.op, 2)
    assert run.ok and not run.notes


def test_a_local_custom_op_goes_with_its_fake_and_its_backward():
    @torch.library.custom_op("sent::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous() * 2

    double.register_fake(lambda x: x.new_empty(x.shape))
    double.register_autograd(lambda ctx, grad: grad * 3)
    run = in_a_clean_process(lambda x: torch.ops.sent.double(x), 2, checks=["dense", "fake", "grad"])
    assert [finding.check for finding in run.findings] == ["grad"]
    assert run.tallies["fake"].passed and not run.notes


def test_code_that_is_sent_by_value_keeps_its_file():
    def op(x):
        raise ValueError("never works")

    (finding,) = in_a_clean_process(op, 1).findings
    assert f"at test_callers_op.py:{op.__code__.co_firstlineno + 1} in op" in finding.message


@pytest.mark.slow
def test_a_subclass_that_a_script_defines_reaches_a_clean_process(project, python):
    wrappers = (Path(__file__).parents[1] / "suites" / "subclass" / "wrappers.py").read_text()
    options = "isolation='template', ops=['t', 'save', 'safe load', 'linear'], max_examples=5"
    run = f"print(opcheck.check_subclass(exact, torch.randn(8, 16), {options}))"
    (project / "own.py").write_text("\n".join([wrappers, AS_ON_A_GPU, run]))
    done = python("own.py")
    assert "PASSED" in done.stdout and IN_PROCESS not in done.stdout, done.stdout + done.stderr


def test_an_op_that_no_other_process_can_reach_runs_here_and_the_report_says_so():
    twos = (2 for _ in iter(int, 1))
    run = in_a_clean_process(lambda x: x * next(twos), 2)
    assert run.ok and IN_PROCESS in run.notes[0] and "generator" in run.notes[0]


@pytest.mark.slow
def test_a_script_that_configures_its_op(project, python, standalone):
    (project / "configured.py").write_text(
        f"import torch, opcheck\n{AS_ON_A_GPU}"
        "factor = 2\n"
        "def configure(value):\n    global factor\n    factor = value\n"
        "def op(x):\n    return factor * x\n"
        "configure(3)\n"
        "report = opcheck.check(\n"
        "    op, (torch.randn(4, 5),), reference=lambda x: 2 * x, isolation='template', raise_exception=False\n)\n"
        "print(report.ok, report.findings[0].script)\n"
    )
    ok, script = python("configured.py").stdout.split()
    assert ok == "False"
    assert "AssertionError" in standalone(script).stderr


@pytest.mark.slow
def test_a_script_with_a_main_guard_is_imported_where_its_op_cannot_be_sent(project, python):
    (project / "guarded.py").write_text("""
import os, torch, opcheck
library = torch.library.Library("guarded", "DEF")
library.define("double(Tensor x) -> Tensor")
library.impl("double", lambda x: x * factor if x.numel() else os.abort(), "CPU")
factor = 1
if __name__ == "__main__":
    import opcheck.workers.worker
    opcheck.workers.worker.accelerator_started = lambda: True
    factor = 2
    options = {"isolation": "template", "checks": ["dense"], "raise_exception": False}
    report = opcheck.check(torch.ops.guarded.double, (torch.randn(4),), reference=lambda x: 2 * x, **options)
    print([finding.kind for finding in report.findings])
""")
    done = python("guarded.py")
    assert done.stdout == "['crash']\n", done.stderr


@pytest.mark.slow
def test_a_default_socket_timeout_does_no_harm(python):
    code = AS_ON_A_GPU + "import socket, torch, opcheck; socket.setdefaulttimeout(0.01); "
    code += "print(opcheck.check(torch.relu, (torch.randn(4, 5),), max_examples=5, isolation='template'))"
    done = python("-c", code)
    assert "PASSED" in done.stdout and IN_PROCESS not in done.stdout, done.stderr


POOL = ThreadPoolExecutor(1)


def uses_a_pool(x):
    return x * POOL.submit(int, 2).result()


def passes(op):
    op(torch.ones(3))  # the thread is then running, and a fork has lost it
    options = {"timeout": 2, "max_examples": 5, "checks": ["dense"], "isolation": "fork"}
    return str(opcheck.check(op, (torch.randn(8, 16),), reference=lambda x: 2 * x, **options))


@pytest.mark.slow
def test_a_thread_pool_is_not_a_hang():
    assert IN_PROCESS not in passes(uses_a_pool)
    with ThreadPoolExecutor(1) as pool:
        assert IN_PROCESS not in passes(lambda x: x * pool.submit(int, 2).result())


def test_an_op_that_needs_a_thread_of_the_callers_own_runs_beside_it():
    requests = queue.SimpleQueue()
    thread = threading.Thread(target=lambda: [reply.put(2) for reply in iter(requests.get, None)])
    thread.start()

    def op(x):
        requests.put(reply := queue.Queue())
        return x * reply.get()

    try:
        assert IN_PROCESS in passes(op)
    finally:
        requests.put(None)
        thread.join()
