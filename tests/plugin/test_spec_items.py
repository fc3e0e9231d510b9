"""Specs as test items, with and without xdist."""

import shutil

import pytest


@pytest.mark.slow
def test_items_fail_alike_with_and_without_workers(project):
    project.write_specs(right="double", strided="double_by_rows", crashing="double_or_crash", _private="double")
    alone = project.pytest()
    checks = ("dense", "layout", "schema", "distribution", "seed")
    assert list(alone.outcomes) == [
        f"test_specs.py::{spec}[{check}-cpu]" for spec in ("right", "strided", "crashing") for check in checks
    ]
    assert alone.result.ret == 1
    assert alone.having("failed") - {"strided[dense-cpu]"} == {"strided[layout-cpu]", "crashing[dense-cpu]"}
    assert all("[distribution" in name or "[seed" in name for name in alone.having("skipped"))
    assert "Fails when x is transposed, and passes without that." in alone.output
    assert "SIGSEGV" in alone.output
    assert "opcheck/plugin" not in alone.output

    shutil.rmtree(project.path / ".opcheck")
    shared = project.pytest("-n", "2", "--opcheck-html=out/page.html", "--opcheck-junit=out/junit.xml")
    assert shared.outcomes == alone.outcomes
    assert shared.report == alone.report
    assert [(each["op"], each["check"]) for each in shared.report["findings"]] == [
        ("crashing", "dense"),
        ("strided", "layout"),
    ]
    assert shared.output.count("FAILED: 2 findings") == 1
    assert "node down" not in shared.output
    assert "x is transposed" in (project.path / "out/page.html").read_text()
    assert f'failures="{len(alone.having("failed"))}"' in (project.path / "out/junit.xml").read_text()

    project.mend()
    again = project.pytest("--lf", "-k", "strided")
    assert again.outcomes == {
        name: "passed" for name, outcome in alone.outcomes.items() if outcome == "failed" and "strided" in name
    }


@pytest.mark.slow
def test_options_reach_the_engine_and_the_command_line_agrees(project):
    project.write_specs(strided="double_by_rows", right="double")
    ran = project.pytest("-x", "--opcheck-seed=7", "--opcheck-max-examples=16", "-k", "dense")
    # The cause is reported under `layout`, whose item was not selected, and the run is red all the same.
    assert ran.outcomes == {"test_specs.py::strided[dense-cpu]": "failed"}
    assert ran.report["runs"][0]["seed"] == 7

    shutil.rmtree(project.path / ".opcheck")
    command = ["run", "test_specs.py::strided", "--seed", "7", "--max-examples", "16", "--json", "cli.json"]
    assert project.command(*command).ret == 1
    by_hand = project.read_json("cli.json")
    assert (by_hand["checks"][0], by_hand["runs"]) == (ran.report["checks"][0], ran.report["runs"])
    assert by_hand["findings"] == ran.report["findings"]


@pytest.mark.slow
def test_compilation_and_devices_add_items(project):
    project.configure('skip = ["leak"]')
    project.write_specs(right="double")
    project.write_specs("test_gpu.py", "import pytest\npytestmark = pytest.mark.opcheck(devices='cuda')", gpu="double")
    ran = project.pytest("--collect-only", "-q", "--opcheck-compile", "--opcheck-device=cpu", "--opcheck-device=cuda")
    ids = {line.partition("::")[2] for line in ran.result.outlines if "::" in line}
    assert {"right[compile-cpu]", "right[compile-cuda]", "right[dense-cpu]", "gpu[dense-cuda]"} <= ids
    assert not [name for name in ids if "leak" in name or (name.startswith("gpu") and "cpu" in name)]


@pytest.mark.slow
def test_the_compile_item_finds_a_graph_break(project):
    project.configure("max-examples = 4\ncompile = true")
    breaking = "def breaks(x):\n    torch._dynamo.graph_break()\n    return x + x\n"
    project.write_specs(more=f"{breaking}\nbroken = Spec(breaks, reference, args=ARGS)")
    ran = project.pytest("test_specs.py::broken[dense-cpu]", "test_specs.py::broken[compile-cpu]")
    assert (ran.having("passed"), ran.having("failed")) == ({"broken[dense-cpu]"}, {"broken[compile-cpu]"})
    assert [finding["kind"] for finding in ran.report["findings"]] == ["graph break"]


@pytest.mark.slow
def test_what_checks_nothing_does_not_pass(project):
    project.configure('max-examples = 8\nchecks = ["dense", "sparse"]\ndevices = ["cpu", "cuda"]')
    project.write_specs(more="hopeless = Spec(double, lambda x: 1 / 0, args=ARGS)", right="double")
    ran = project.pytest("-rs")
    assert ran.having("passed") == {"right[dense-cpu]"}
    assert ran.having("failed") == {f"hopeless[{check}-cpu]" for check in ("dense", "sparse", "distribution", "seed")}
    assert "NOT CHECKED: hopeless: on every input the reference raises" in ran.output
    assert "the device cuda is not available" in ran.output
    assert ran.report["ok"] is False


@pytest.mark.slow
def test_a_remote_worker_needs_no_shared_disk(project, tmp_path):
    """The worker has a copy of the project, and is not asked for it afterwards. The controller never imports torch."""
    project.write_specs(strided="double_by_rows")
    project.configure("max-examples = 24")
    project.write(
        "conftest.py",
        "import shutil, sys\n"
        "def pytest_unconfigure(config):\n"
        "    if not hasattr(config, 'workerinput'):\n"
        "        print('torch in the controller:', 'torch' in sys.modules)\n"
        "def pytest_runtest_teardown():\n"
        "    shutil.rmtree('.opcheck', ignore_errors=True)\n",
    )
    far = tmp_path / "far"
    ran = project.pytest(
        "-d", f"--tx=popen//chdir={far}", "--rsyncdir=.", "-k", "layout", "--opcheck-html=page.html", cold=True
    )
    assert ran.having("failed") == {"strided[layout-cpu]"}
    assert list(far.rglob("test_specs.py")) and not list(far.rglob("strided-*"))
    (finding,) = ran.report["findings"]
    assert finding["case"].startswith(str(project.path / ".opcheck"))
    assert "def main():" in (project.path / "page.html").read_text()
    assert "torch in the controller: False" in ran.output
    shutil.rmtree(far)
    assert project.command("replay", finding["case"]).ret == 1


@pytest.mark.gpu
def test_a_gpu_gets_its_own_items_and_its_cases_replay_on_the_cpu(project_with_gpus):
    project = project_with_gpus
    only_cpu = "def only_cpu(x):\n    return torch.from_numpy(x.numpy() * 2)\n"
    project.write_specs(more=f"{only_cpu}\nhost = Spec(only_cpu, reference, args=ARGS)", strided="double_by_rows")
    ran = project.pytest("-n", "2", "-k", "cuda and dense")
    assert (ran.having("failed"), ran.having("skipped")) == ({"strided[dense-cuda]"}, {"host[dense-cuda]"})
    (finding,) = ran.report["findings"]
    replayed = project.pytest(finding["case"], "--opcheck-device=cpu", "--opcheck-device=cuda", "--opcheck-require-gpu")
    assert replayed.having("failed") == {"replay[layout-cpu]", "replay[layout-cuda]"}


@pytest.mark.slow
def test_a_spec_in_a_class_is_warned_of(project):
    project.write_specs(more="class TestIt:\n    inner = Spec(double, args=ARGS)")
    assert "the spec inner does not run" in project.pytest("--collect-only").output


@pytest.mark.slow
def test_ctrl_c_keeps_the_findings_in_the_reports(project):
    interrupting = (
        "import os, signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\nPYTEST = os.getpid()\n"
        "def op(x):\n    if x.shape[0] > 100:\n        os.kill(PYTEST, signal.SIGINT)\n        time.sleep(30)\n"
        "    return x\nwrong = Spec(op, reference, args=ARGS)"
    )
    project.write_specs(more=interrupting)
    ran = project.pytest("--opcheck-max-examples=100")
    assert ran.result.ret == pytest.ExitCode.INTERRUPTED
    assert ([each["op"] for each in ran.report["findings"]], ran.report["runs"][0]["interrupted"]) == (["wrong"], True)


SLOW_AND_COUNTED = """
import os, time

def counted(x):
    open("process-" + os.environ["PYTEST_XDIST_WORKER"], "w").close()
    time.sleep(0.01)
    return x + x

slow = Spec(counted, reference, args=ARGS)
"""


@pytest.mark.slow
def test_workers_that_have_items_of_one_spec_search_once(project):
    project.write_specs(more=SLOW_AND_COUNTED)
    ran = project.pytest("-n", "2", "-v")
    assert "[gw0]" in ran.output and "[gw1]" in ran.output
    assert len(ran.having("passed")) == 3
    assert len([*project.path.glob("process-*")]) == 1
