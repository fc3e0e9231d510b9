"""`run`, `list` and `replay`, and what each says to bad input."""

import json
import shutil
from pathlib import Path

import pytest

SPECS = """
import torch
from opcheck import OneOf, Size, Spec, Tensor

m, n = Size("m"), Size("n")
right = Spec(torch.mul, lambda x, by: x * by, args={"x": Tensor(m, n), "by": OneOf(2.0, -1)})
wrong = Spec(lambda x: x.abs(), lambda x: x, args={"x": Tensor(m, n)})
nothing = Spec(torch.neg, lambda x: x.no_such_method(), args={"x": Tensor(m)})
"""
ONE_TENSOR = "from opcheck import *\nspec = Spec(abs, abs, args=dict(x=Tensor({})))"


@pytest.fixture
def saved(cli, project):
    (project / "mine.py").write_text(SPECS)
    assert cli("run", "mine.py::wrong", "--max-examples", 10, "--json", "out/report.json")[0] == 1
    return Path(json.loads((project / "out/report.json").read_text())["findings"][0]["case"])


def test_run_reports_as_json(saved, project):
    report = json.loads((project / "out/report.json").read_text())
    assert (report["version"], report["ok"]) == (1, False)
    (finding,) = report["findings"]
    assert (finding["op"], finding["check"], Path(finding["script"]).exists()) == ("wrong", "dense", True)
    row = next(row for row in report["checks"] if row["check"] == "dense")
    assert row["failed"] > 0
    assert row["passed"] + row["failed"] >= 10


def test_exit_statuses(cli, project):
    (project / "mine.py").write_text(SPECS)
    assert cli("run", "mine.py::right", "--max-examples", 10)[0] == 0
    status, printed = cli("run", "mine.py::nothing", "mine.py::right", "--max-examples", 10)
    assert status == 2
    assert "no_such_method" in printed


def test_list(cli, project):
    (project / "mine.py").write_text(SPECS)
    assert [line.split()[0] for line in cli("list", "mine.py")[1].splitlines()] == ["right", "wrong", "nothing"]
    assert {"linear", "mlp"} <= set(cli("list")[1].split())


@pytest.mark.parametrize(
    "specs", ["first = spec(abs)\nsecond = spec(torch.clone)", "both = [spec(abs), spec(torch.clone)]"]
)
def test_specs_that_share_a_name_or_a_list_all_run_and_replay(specs, cli, project):
    maker = "spec = lambda op: Spec(op, torch.clone, name='copy', args={'x': Tensor(9)})"
    (project / "alike.py").write_text(f"import torch\nfrom opcheck import *\n{maker}\n{specs}")
    status, printed = cli("run", "alike.py", "--max-examples", 5, "-v")
    assert (status, printed.count("  dense  ")) == (1, 2)
    assert cli("replay", ".opcheck")[0] == 1


@pytest.mark.slow
def test_ctrl_c_during_the_import_of_torch_is_not_lost(cold_python, project):
    program = (
        "import os, signal, sys, opcheck.cli\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "class Careless:\n"
        "    def find_spec(name, *_):\n"
        "        try:\n"
        "            name == 'torch._C' and signal.raise_signal(signal.SIGINT)\n"
        "        except BaseException:\n"
        "            pass\n"
        "sys.meta_path.insert(0, Careless)\nopcheck.cli.main()"
    )
    (project / "report.json").write_text('{"ok": true}')
    done = cold_python("-c", program, "run", "linear", "--json", "report.json", "--junit", "r.xml", "--html", "r.html")
    assert (done.returncode, done.stdout) == (130, ""), done.stderr
    assert json.loads((project / "report.json").read_text())["ok"] is False


def test_replay_takes_a_folder_and_follows_a_moved_project(saved, cli, project, tmp_path_factory):
    assert cli("replay", saved.parent)[0] == 1
    clone = shutil.copytree(project, tmp_path_factory.mktemp("moved") / "clone")
    (clone / "mine.py").write_text(SPECS.replace("x.abs()", "x.clone()"))
    assert cli("replay", clone / ".opcheck")[0] == 0


@pytest.mark.parametrize(
    ("args", "text", "cause"),
    [
        (["run", "liner"], None, "Did you mean 'linear'"),
        (["run", "absent.py"], None, "there is no file"),
        (["run", "bad.py"], "", "defines no spec"),
        (["run", "bad.py"], "def f(:", "line 1: SyntaxError"),
        (["run", "bad.py"], "\nimport no_such_module", "line 2: ModuleNotFoundError"),
        (["run", "bad.py"], "import opcheck\nopcheck.Tensor(2, layout='x')", "Did you mean 'layouts'"),
        (["run", "bad.py"], ONE_TENSOR.format("3, broadcast=[5]"), "dimension 5"),
        (["run", "bad.py"], ONE_TENSOR.format("3, low=3, high=1"), "above high"),
        (["run", "bad.py"], ONE_TENSOR.format("3, device='gpu'"), "not a device"),
        (["run", "bad.py"], ONE_TENSOR.format("3, pattern=lambda values: values"), "raises at sizes"),
        (["run", "bad.py"], ONE_TENSOR.format("3, pattern=lambda *_: None"), "must return a tensor"),
        (["run", "bad.py"], "import opcheck\nopcheck.SparseTensor(3, formats=['csr'])", "two sparse dimensions"),
        (["run", "linear", "--folder", "bad.py"], "", "it is a file"),
        (["run", "bad.py::rihgt"], SPECS, "Did you mean 'right'"),
        (["run", "linear", "--device", "cuda:99"], None, "not available"),
        (["run", "linear", "--device", "gpu"], None, "not a device"),
        (["run", "linear", "--max-examples", "0"], None, "at least 1"),
        (["replay", "absent.json"], None, "cannot read"),
        (["replay", "."], None, "no saved case"),
    ],
)
def test_bad_input(args, text, cause, cli, project):
    if text is not None:
        (project / "bad.py").write_text(text)
    status, printed = cli(*args)
    assert (status, printed.count("\n")) == (2, 1), printed
    assert cause in printed


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "upgrade opcheck"),
        ("]}}}]\n}", "", "not a whole JSON case"),
        ('"shape": [1, 1]', '"shape": [100000, 100000]', "past the limit"),
        ('"layout": {}', '"layout": {"offset": 99999999999}', "past the limit"),
        ('"shape": [1, 1]', '"shape": [1, 2]', "has 1 values"),
        ('"float32"', '"__import__"', "missing or unknown"),
        ('"check": "dense"', '"check": "dnese"', "Did you mean 'dense'"),
        ('"options": {}', '"options": {"mode": "no_grad"}', "unknown option of the dense check 'mode'"),
        ('"layout": {}', '"layout": {"ofset": 1}', "at calls.0.inputs.x.layout.ofset"),
        ('"name": "wrong"', '"name": "torch"', "unknown spec"),
        ('"name": "wrong"', '"name": "right"', "does not fit"),
    ],
)
def test_a_bad_case_is_refused(old, new, cause, saved, cli):
    assert old in saved.read_text()
    saved.write_text(saved.read_text().replace(old, new))
    status, printed = cli("replay", saved)
    assert (status, printed.count("\n")) == (2, 1), printed
    assert cause in printed


def test_a_misspelt_mode_is_named_by_replay_and_by_the_next_run(saved, cli):
    text = saved.read_text().replace('"check": "dense"', '"check": "modes"')
    saved.write_text(text.replace('"options": {}', '"options": {"mode": "nograd"}'))
    for command in (["replay", saved], ["run", "mine.py", "--max-examples", 1]):
        assert "unknown mode 'nograd'. Did you mean 'no_grad'?" in cli(*command)[1]


@pytest.mark.slow
def test_modules_of_the_users_named_like_ours_do_not_get_in_the_way(python, project):
    (project / "impl.py").write_text("def twice(x):\n    return x + x\n")
    (project / "specs.py").write_text(
        "import impl, opcheck\nmine = opcheck.Spec(impl.twice, lambda x: 2 * x, args={'x': opcheck.Tensor(3)})"
    )
    for target in ("specs.py", "linear"):
        done = python("-m", "opcheck", "run", target, "--max-examples", 5)
        assert done.returncode == 0, done.stderr
