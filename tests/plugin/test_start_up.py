"""What happens before any op runs: loading, refusing bad options, and sharing out GPUs."""

import os
import tomllib
from pathlib import Path

import pytest

from opcheck.workers import gpus

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Puts on the path an nvidia-smi whose GPUs have this many MiB free."""

    def install(*free, models=("H100",) * 8):
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        rows = "".join(f"{index}, GPU-{index}abc, {mib}, {models[index]}\n" for index, mib in enumerate(free))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv(gpus.VISIBLE, raising=False)

    return install


def test_the_entry_point_costs_other_projects_nothing(pytester, monkeypatch, cards):
    cards(1000, 1000)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # with that, -p takes an entry point's name
    ((name, module),) = tomllib.loads(PYPROJECT.read_text())["project"]["entry-points"]["pytest11"].items()
    installed = pytester.mkdir("installed-1.dist-info")
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: installed\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    pytester.makefile(".json", data='{"version": 1}')
    pytester.makepyfile(
        """
        import os, sys

        def test_untouched(pytestconfig):
            assert pytestconfig.getoption("--opcheck-seed") is None
            assert not {"torch", "numpy", "hypothesis", "jinja2", "rich"} & sys.modules.keys()
            assert "CUDA_VISIBLE_DEVICES" not in os.environ
        """
    )
    for workers in ("0", "2"):
        result = pytester.runpytest_subprocess("-p", name, "-p", "xdist", "-n", workers)
        result.assert_outcomes(passed=1)
        result.stdout.no_fnmatch_line("*= opcheck =*")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("sede = 1", [], "[tool.opcheck]: unknown key 'sede'. Did you mean 'seed'?"),
        ("", ["--opcheck-effort=nighty"], "unknown effort 'nighty'. Did you mean 'nightly'?"),
        ("", ["--opcheck-html=kernels.py/page.html"], "cannot write"),
        ('regressions = "gone"', [], "gone, which is no folder"),
    ],
)
def test_bad_settings_are_refused_before_any_test(project, table, options, message):
    project.configure(table)
    project.write("test_it.py", "def test_it(): pass")
    ran = project.pytest(*options)
    assert (ran.result.ret, ran.outcomes) == (pytest.ExitCode.USAGE_ERROR, {})
    assert message in ran.output
    assert "Traceback" not in ran.output


@pytest.mark.slow
def test_a_gpu_job_cannot_go_green_on_skips(project):
    project.write("test_it.py", "import pytest\n@pytest.mark.skip('no GPU')\ndef test_it(): pass")
    ran = project.pytest("--opcheck-require-gpu")
    assert (ran.result.ret, ran.having("failed")) == (1, {"test_it"})
    assert "sees no GPU" in ran.output


def test_auto_fits_the_memory_and_each_worker_gets_its_gpu(project, cards):
    cards(9000, 5000, 80000)
    project.configure("gpu-gib-per-worker = 4")
    project.write(
        "conftest.py",
        "import os\n"
        "if worker := os.environ.get('PYTEST_XDIST_WORKER'):\n"
        "    open(worker, 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "def pytest_xdist_auto_num_workers():\n"
        "    return 64\n",
    )
    project.write("test_it.py", "import sys\ndef test_it(): assert 'torch' not in sys.modules")
    assert project.pytest("-n", "auto", plain=True).result.ret == 0
    seen = {path.name: path.read_text() for path in project.path.glob("gw*")}
    assert seen == {"gw0": "0,1,2", "gw1": "1,2,0", "gw2": "2,0,1"}


@pytest.mark.parametrize(
    ("free", "visible", "names", "room"),
    [
        ((81000,), None, ["0"], 19),
        ((100,), None, ["0"], 1),
        ((100, 9000, 17000), "2,1", ["2", "1"], 4),
        ((100, 9000), "GPU-1a", ["GPU-1a"], 2),
        ((9000, 9000), "1,-1,0", ["1"], 2),
        ((9000,), "", [], None),
        ((9000,), "MIG-a,MIG-b", ["MIG-a", "MIG-b"], None),
        (("[N/A]",), None, ["0"], None),
        ((), None, [], None),
    ],
)
def test_only_visible_gpus_count(cards, monkeypatch, free, visible, names, room):
    cards(*free)
    if visible is not None:
        monkeypatch.setenv(gpus.VISIBLE, visible)
    assert [gpu.name for gpu in gpus.visible()] == names
    assert gpus.room_for_workers(4) == room


def test_among_different_models_an_ordinal_is_not_an_index(cards, monkeypatch):
    cards(9000, 80000, models=("T4", "H100"))
    assert [gpu.name for gpu in gpus.visible()] == ["GPU-0abc", "GPU-1abc"]
    monkeypatch.setenv(gpus.VISIBLE, "1")  # which to CUDA is the slower one
    assert gpus.room_for_workers(4) == 2
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpus.room_for_workers(4) == 19


def test_no_driver_means_no_limit(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    assert gpus.room_for_workers(4) is None
