"""An op that compiles as it runs is not taken for hung, and does not compile for every size."""

import subprocess
import time

import pytest
import torch

import opcheck
from opcheck import Size, Spec, Tensor
from opcheck.engine import Settings, pace, run_spec
from opcheck.inputs.simplest import simplest_call
from opcheck.workers import builds, child
from opcheck.workers.builds import MORE_KERNELS, Bill, Build, Ledger, NotBuilt
from opcheck.workers.limits import Deadline, Limits, SlowBuild
from opcheck.workers.messages import Building

ROWS = {"x": Tensor(Size("m"), Size("n"))}


def double(x):
    return 2 * x


def compiled(log, seconds=0):
    def backend(graph, inputs):
        with log.open("a") as file:
            file.write(".")
        time.sleep(seconds)
        return graph.forward

    kernels = []  # filled in the worker, since a compiled function cannot be sent there

    def op(x):
        if not kernels:
            kernels.append(torch.compile(lambda x: x + x, backend=backend, dynamic=False))
        return kernels[0](x)

    return op


@pytest.mark.slow
def test_the_builds_of_a_run_are_bounded_and_the_search_goes_on_without_more(tmp_path):
    spec = Spec(compiled(tmp_path / "builds"), double, args=ROWS)
    run = run_spec(spec, Settings(max_examples=60, checks=["dense", "schema"], quick=True))  # with no survey
    assert run.ok and run.tallies["dense"].passed == 60
    assert 2 <= len((tmp_path / "builds").read_text()) <= 6
    assert "kernels past the budget" in "".join(run.left_out)


@pytest.mark.slow
def test_compiling_is_no_hang(tmp_path):
    spec = Spec(compiled(tmp_path / "builds", seconds=1.5), double, args=ROWS)
    run = run_spec(spec, Settings(max_examples=3, checks=["dense"], timeout=0.5, quick=True))
    assert run.ok and run.tallies["dense"].passed == 3 and not any("slow" in note for note in run.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "passed"), [("timeout 2 sh -c 'while :; do :; done'", 3), ("sleep 3", 0)])
def test_waiting_for_a_busy_program_is_no_hang_and_for_an_idle_one_is(command, passed):
    def op(x):
        if not x.is_contiguous() or not passed:
            subprocess.run(command, shell=True)
        return 2 * x

    run = run_spec(Spec(op, double, args=ROWS), Settings(max_examples=3, checks=["dense"], timeout=0.4))
    assert run.tallies["dense"].passed == passed


@pytest.mark.slow
def test_many_runs_of_a_slow_reference_are_no_hang():
    def slow(x):
        time.sleep(0.03)
        return 2 * x

    spec = Spec(lambda x: 2.001 * x, slow, args={"x": Tensor(2)}, dtypes=[torch.float32])
    [finding] = run_spec(spec, Settings(max_examples=1, checks=["dense"], timeout=0.5)).findings
    assert finding.kind == "values"


def test_a_call_on_which_the_reference_is_slow_is_given_up_and_the_report_says_so(monkeypatch):
    def slow_when_long(x):
        time.sleep(0.05 * (x.numel() > 2000))
        return 2 * x

    monkeypatch.setattr(pace, "SLOW_STEP", 0.01)
    run = run_spec(
        Spec(double, slow_when_long, args=ROWS), Settings(max_examples=60, checks=["dense", "grad"], aim=600)
    )
    assert run.ok and "the reference is too slow at this size" in run.tallies["grad"].skips
    assert any("calls of" in each for each in run.left_out)


def test_a_call_on_which_the_op_is_slow_gets_its_values_checked_and_little_more(monkeypatch):
    def slow_when_long(x):
        time.sleep(0.1 * (x.numel() > 2000))
        return 2 * x

    monkeypatch.setattr(pace, "SLOW_STEP", 0.2)
    settings = Settings(max_examples=60, checks=["dense", "memory", "modes"], aim=600)
    run = run_spec(Spec(slow_when_long, double, args=ROWS), settings)
    assert run.ok and any("calls of" in each for each in run.left_out)
    assert "the op is too slow at this size" in run.tallies["modes"].skips.keys() - run.tallies["dense"].skips.keys()


@pytest.mark.slow
def test_the_memory_check_makes_an_op_compile_nothing_more(tmp_path):
    spec = Spec(compiled(tmp_path / "builds"), double, args={"x": Tensor(4, 8, grad=False)}, dtypes=[torch.float32])
    run = run_spec(spec, Settings(max_examples=1, checks=["dense", "memory"]))
    assert run.ok and run.tallies["memory"].passed == 1 and (tmp_path / "builds").read_text() == "."


def test_an_op_whose_every_word_and_size_needs_a_build_that_is_refused_gets_a_verdict():
    def op(x, mode):
        if mode != "plain" or x.shape != (4, 8):
            raise NotBuilt(MORE_KERNELS)
        return 2 * x

    report = opcheck.check(op, (torch.randn(4, 8), "plain"), checks=["layout"], max_examples=20)
    assert report.ok


@pytest.mark.slow
def test_a_build_that_does_not_end_is_given_up_and_is_no_hang(tmp_path, monkeypatch):
    def backend(graph, inputs):
        time.sleep(600 * (inputs[0].numel() > 500))
        return graph.forward

    def op(x):
        builds.GRAPH_PRICE = 0.1  # here, since a worker need not be a fork of the test
        return torch.compile(lambda x: x + x, backend=backend, dynamic=False)(x)

    monkeypatch.setattr(builds, "SLOW_BUILD", 2)
    spec = Spec(op, double, args=ROWS)
    calls = [simplest_call(spec, {"m": m, "n": 8}) for m in (2, 3, 100, 4)]
    run = run_spec(spec, Settings(max_examples=4, checks=["dense"], timeout=1), calls=calls)
    assert run.ok and "1 case with a kernel that takes over 2 s to build" in run.left_out


def endless_build(subject):
    child.tell(Building(0.1))
    time.sleep(100)
    yield


def test_a_slow_build_is_given_up_though_nobody_waits_and_the_step_has_patience():
    with Settings(isolation="fork").workers(Spec(double, double, args=ROWS)) as workers:
        worker, limits, ends = workers.new(), Limits(100), Deadline.after(50)
        worker.send(endless_build, limits)
        while not worker.has_finished():
            ends.enforce()
        with pytest.raises(SlowBuild, match=r"0\.1 s"):
            list(worker.receive(limits))


def test_a_check_with_its_own_budget_may_build_for_an_op_whose_builds_are_slow():
    ledger = Ledger(budget=0, reserve=5)
    assert ledger.allowance_of("scale", 4).allows("new") and not ledger.allowance.allows("new")
    ledger.add(Bill((Build("large", 25),)), "scale")
    assert not ledger.allowance_of("scale", 4).allows("new")
    assert not Ledger(budget=0, reserve=builds.GRAPH_PRICE).allowance_of("scale", 4).allows("new")
