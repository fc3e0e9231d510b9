"""`[tool.opcheck]`."""

import re

import pytest

from opcheck import UsageError
from opcheck.checks.registry import with_their_parts
from opcheck.project.config import Config

# As the first release documents it. Later ones must read this.
FULL = """\
[tool.opcheck]
seed = 4
effort = "nightly"
max-graphs = 2
compile = true
devices = ["cpu", "cuda:1"]
checks = ["dense", "leak", "grad"]
skip = ["leak"]
timeout = 1.5
isolation = "fork"
folder = "build/found"
regressions = "tests/cases"
gpu-gib-per-worker = 10

[[tool.opcheck.known-failures]]
op = "my::op"
check = "dense"
device = "cuda"
torch = "<2.13"
kind = "values"
depends-on = ["layout"]
reason = "naïve indexing"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("OPCHECK_DIR", raising=False)

    def load(text, encoding="utf-8"):
        (tmp_path / "pyproject.toml").write_bytes(text.encode(encoding))
        return Config.load(tmp_path)

    return load


def test_every_key_takes_effect(load, tmp_path):
    config = load(FULL)
    settings = config.settings()
    assert (settings.seed, settings.max_examples, settings.max_graphs, settings.compile) == (4, 3000, 2, True)
    assert (settings.checks, settings.timeout, settings.isolation) == (
        tuple(with_their_parts(["dense", "grad"])),
        1.5,
        "fork",
    )
    assert (settings.folder, config.regressions) == (tmp_path / "build/found", (tmp_path / "tests/cases",))
    assert (config.options["devices"], config.gpu_gib_per_worker) == (("cpu", "cuda:1"), 10)
    assert [(entry.reason, entry.depends_on) for entry in config.known_failures] == [("naïve indexing", ("layout",))]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + FULL,
        FULL.replace("\n", "\r\n"),
        FULL.replace("\n", "\n\t  "),
        FULL.replace("-", "_"),
        "\n".join("\n".join([lines[0], *lines[:0:-1]]) for lines in map(str.splitlines, FULL.split("\n\n")[::-1])),
    ],
    ids=["bom", "crlf", "indented", "underscores", "reversed"],
)
def test_how_the_file_was_saved_does_not_matter(load, saved):
    assert load(saved) == load(FULL)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed", "sead", "unknown key 'sead'. Did you mean 'seed'?"),
        ('"leak"]', '"leek"]', "unknown check 'leek'. Did you mean 'leak'?"),
        ('check = "dense"', 'check = "dence"', "known failure 1: unknown check 'dence'. Did you mean 'dense'?"),
        ("reason", "raeson", "known failure 1: unknown key 'raeson'. Did you mean 'reason'?"),
        ('op = "my::op"', "", "known failure 1: it has no op"),
        ("<2.13", "old", "torch must be versions such as"),
        ('"<2.13"', "2.10", "torch must be a string"),
        ('device = "cuda"', 'device = "cdua"', "unknown device 'cdua'. Did you mean 'cuda'?"),
        ("seed = 4", "seed = true", "seed must be a whole number of at least 0, not True"),
        ("compile = true", 'compile = "false"', "compile must be true or false, not 'false'"),
        ('["dense", "leak", "grad"]', "[]", "checks must be a list that is not empty"),
        ("seed = 4", "max_graphs = 1", "max-graphs is set twice"),
        ("[[tool.opcheck.known-failures]]", "[tool.opcheck.known-failures]", "head each entry with [["),
        ('"values"', '"vlaues"', "known failure 1: unknown kind 'vlaues'. Did you mean 'values'?"),
        ("tool.opcheck", "tool.OpCheck", "has a table [tool.OpCheck], which opcheck does not read"),
        ("tool.opcheck", "tools.op-check", "has a table [tools.op-check]"),
        pytest.param("seed = 4", "seed = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="nested"),
        ("seed = 4", "jobs = 0", "jobs must be a whole number of at least 1, not 0"),
        ("seed = 4", "seed 4", "is not valid TOML: Expected '=' after a key in a key/value pair (at line 2"),
    ],
)
def test_a_mistake_is_named(load, old, new, message):
    with pytest.raises(UsageError, match=f"pyproject.toml.*{re.escape(message)}"):
        load(FULL.replace(old, new))


@pytest.mark.parametrize(("encoding", "message"), [("utf-16", "it is UTF-16"), ("cp1252", "line 22 is not UTF-8")])
def test_another_encoding_is_refused_and_not_ignored(load, encoding, message):
    with pytest.raises(UsageError, match=message):
        load(FULL, encoding)


def test_the_nearest_table_holds_and_other_files_are_not_judged(load, tmp_path):
    load(FULL)
    (inner := tmp_path / "package" / "src").mkdir(parents=True)
    (inner.parent / "pyproject.toml").write_text("not TOML at all")
    assert Config.load(inner).path == tmp_path / "pyproject.toml"


def test_later_layers_win(load, monkeypatch, tmp_path):
    config = load('[tool.opcheck]\nmax-examples = 7\nskip = "leak"\ncompile = true\nfolder = "a"')
    assert config.but(seed=None, effort=None).settings().max_examples == 7
    assert config.but(effort="quick").settings().max_examples == 100
    assert config.but(effort="quick", max_examples=9).settings().max_examples == 9
    assert config.but(checks=["leak"]).settings().checks == ("leak",)
    assert not config.but(compile=False).settings().compile
    monkeypatch.setenv("OPCHECK_DIR", str(tmp_path / "b"))
    assert Config.load(tmp_path).settings().folder == Config.load(tmp_path).folder == tmp_path / "b"
