"""Triton's real compiler, which needs no GPU once it is told what to compile for."""

import pytest

pytest.importorskip("triton")

PREAMBLE = """
import contextlib, os, pathlib, torch, triton, triton.language as tl
from unittest import mock
from triton.backends.compiler import GPUTarget
from opcheck.compat.triton import ahead, autotuners, compiles

hopper = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
triton.runtime.driver.set_active(hopper)
X = torch.ones(1024)

def watching(before_lowering=lambda tile: None):
    return compiles.around_triton_compiles(lambda key: contextlib.nullcontext(compiles.TritonBuild(before_lowering)))

def cached():
    return len([*pathlib.Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")])
"""

CONFIGS = """
@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256, 3, 512, 2**17)], key=[])
@triton.heuristics({"EVEN": lambda given: 1024 % given["BLOCK"] == 0})
@triton.jit
def double(x, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 2 * tl.load(x + tl.arange(0, BLOCK)))

def launch(index):
    with mock.patch.object(double, "configs", [double.configs[index]]):
        double.run(X, grid=(1,), warmup=True)

def refuse_wide_tiles(tile):
    assert tile < 256

with watching(refuse_wide_tiles):
    with mock.patch.object(triton.runtime.Autotuner, "run"), autotuners.compilations_of_configs() as by_config:
        double[(1,)](X)
    compilations = [each for index in range(5) for each in by_config["double", index]]
    assert len(compilations) == 5 and not cached()
    assert ahead.compile_ahead(compilations, budget=0.1) == compilations[:1] and cached() == 1
    assert ahead.compile_ahead(compilations, budget=600) == compilations and cached() == 3
    for index in (0, 1, 3):
        launch(index)
    assert cached() == 3
"""

SCOUT = """
import opcheck
from opcheck.inputs.simplest import simplest_call
from opcheck.workers import child, scout
from opcheck.workers.subject import Subject

@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], key=[])
@triton.jit
def scale(x, BY: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), BY * tl.load(x + tl.arange(0, BLOCK)))

def launch(x, by, **more):
    scale.run(x, by, triton.next_power_of_2(len(x)), grid=(1,), **{"warmup": False} | more)
    return x

class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: launch(x.clone(), 2))
    backward = staticmethod(lambda ctx, incoming: launch(incoming.clone(), 3))

spec = opcheck.Spec(Scale.apply, lambda x: 2 * x, args={"x": opcheck.Tensor(opcheck.Size("n"))}, dtypes=[torch.float32])
calls, child.serving = [simplest_call(spec, {"n": n}) for n in (7, 8, 100)], True
with watching():
    scout._build(calls, 600, (), Subject("cpu", spec))
    assert cached() == 4
    with autotuners.first_triton_configs():
        for length, by in [(8, 2), (8, 3), (100, 2), (100, 3)]:
            launch(torch.ones(length), by, warmup=True)
    assert cached() == 4
"""

PRODUCT = """
@triton.jit
def square(x, PRECISION: tl.constexpr):
    places = x + 32 * tl.arange(0, 32)[:, None] + tl.arange(0, 32)
    tl.store(places, tl.dot(tl.load(places), tl.load(places), input_precision=PRECISION))

with watching():
    for x, precision, expected in [(X, "ieee", False), (X.half(), "tf32", False), (X, "tf32", True)]:
        square.warmup(x, precision, grid=(1,))
        assert compiles.has_built_a_tf32_kernel() == expected
"""

LAUNCHER = """
@triton.jit
def clear(x):
    tl.store(x, 0.0)

hopper.launcher_cls.side_effect = RuntimeError("there is no C compiler")
with watching():
    kernel = clear.warmup(X, grid=(1,))
assert hopper.launcher_cls.call_args.args[0] is kernel.src and cached() == 1
"""

AT_ONCE = """
import time

@triton.jit
def clear(x):
    tl.store(x, 0.0)

def note_a_build(tile):
    with open("builds", "a") as file:
        file.write(".")
    time.sleep(0.5)

is_parent = os.fork()
with watching(note_a_build):
    clear.warmup(X, grid=(1,))
assert os.wait()[1] == 0 if is_parent else os._exit(0)
"""


@pytest.fixture
def run(project, cold_python, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project / "cache"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def run(source):
        (project / "script.py").write_text(PREAMBLE + source)
        return cold_python("script.py")

    return run


def test_configs_that_are_built_ahead_are_not_built_again_and_bad_ones_stop_no_other(run):
    done = run(CONFIGS)
    assert done.returncode == 0, done.stderr


def test_the_scout_builds_the_very_kernels_that_the_forward_and_the_backward_will_need(run):
    done = run(SCOUT)
    assert done.returncode == 0, done.stderr


def test_tf32_is_known_from_the_code_of_a_kernel(run):
    done = run(PRODUCT)
    assert done.returncode == 0, done.stderr


def test_a_launcher_is_built_beside_its_kernel_and_its_error_waits_for_the_launch(run):
    done = run(LAUNCHER)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_two_processes_that_need_a_kernel_at_once_build_it_once(run, project):
    done = run(AT_ONCE)
    assert done.returncode == 0 and (project / "builds").read_text() == ".", done.stderr


STATIC_ASSERT = """
from opcheck.model.raised import Raised

@triton.jit
def even(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK % 2 == 0, "an even block")

try:
    with watching():
        even.run(X, BLOCK=3, grid=(1,), warmup=True)
except Exception as error:
    print(Raised.of(error).origin.name)
"""


def test_a_static_assert_is_the_ops_own_refusal(run):
    assert run(STATIC_ASSERT).stdout == "STATEMENT\n"
