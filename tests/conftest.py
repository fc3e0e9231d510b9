import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import warm_python


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """So that no test meets another's saved failures."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPCHECK_DIR", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def project(tmp_path):
    return tmp_path


@pytest.fixture(scope="session")
def faulty():
    """The module of planted faults, importable by name as a user's module is."""
    if "faulty_ops" not in sys.modules:
        found = importlib.util.spec_from_file_location("faulty_ops", Path(__file__).with_name("ops") / "faulty_ops.py")
        sys.modules["faulty_ops"] = module = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    return sys.modules["faulty_ops"]


@pytest.fixture
def python():
    return warm_python.run


@pytest.fixture
def cold_python():
    """For tests of how a program starts."""

    def run(*args, **options):
        return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture
def standalone(python, tmp_path_factory):
    """Runs a repro script from another folder, in a process that cannot import opcheck."""
    driver = "import runpy, sys; sys.modules['opcheck'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    return lambda script: python("-c", driver, script, cwd=tmp_path_factory.mktemp("elsewhere"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command line, run in this process. Returns the exit status and all that was printed."""
    from opcheck.cli import main

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["opcheck", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        return ending.value.code, printed.out + printed.err

    return run


@pytest.fixture
def holds_up(cli, standalone):
    """A finding's saved case fails again, and its script fails on an assertion of its own."""

    def confirm(finding):
        status, printed = cli("replay", finding.case)
        assert status == 1, printed
        done = standalone(finding.script)
        assert done.returncode == 1 and re.search(r"^(AssertionError|Fault)", done.stderr, re.MULTILINE), done.stderr

    return confirm
