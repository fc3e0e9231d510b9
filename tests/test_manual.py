"""The manual's examples run, and print what it shows.

A `python` block is run, or with a `title=` written to that file. A `console` block has commands after `$`, each
followed by its output, in which `...` stands for anything. Other blocks are fragments, or need a GPU or the network.
"""

import doctest
import importlib.metadata
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(python|console)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if BLOCK.search(page.read_text())]
API = re.findall(r"^::: (\S+)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)


def shows(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


def run_commands(block):
    if not any(importlib.metadata.distributions(name="opcheck")):
        pytest.skip("the commands need opcheck to be installed")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True, timeout=900)
        assert shows(shown, done.stdout) and (shown or not done.returncode), f"{command}\n{done.stdout}{done.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_page(page, project, python):
    program = ""
    for language, title, text in BLOCK.findall(page.read_text()):
        if language == "console":
            run_commands(text)
        elif title:
            (project / title).write_text(text)
        else:
            program += text
    (project / "page.py").write_text(program)
    done = python("page.py")
    assert done.returncode == 0, done.stderr


DOCTEST = """
import doctest, sys, torch, impl, opcheck
test = doctest.DocTestParser().get_doctest(eval(sys.argv[1]).__doc__, globals(), sys.argv[1], None, 0)
sys.exit(doctest.DocTestRunner().run(test).failed)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in API if ">>>" in pkgutil.resolve_name(name.replace(".", ":")).__doc__]
)
def test_a_docstring(name, python):
    done = python("-c", DOCTEST, name)
    assert done.returncode == 0, done.stdout + done.stderr
