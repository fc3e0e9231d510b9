"""The wheel holds every file of the packages, and works outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        held = set(archive.namelist())
    files = [path for package in ("opcheck", "impl", "specs") for path in (ROOT / package).rglob("*") if path.is_file()]
    wanted = {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    assert any(name.endswith(".cu") for name in wanted)
    assert wanted <= held

    command = [sys.executable, "-m", "opcheck", "run", "linear", "--max-examples", "10"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    pytest.importorskip("triton")
    example = (ROOT / "docs/guides/generated-kernels.md").read_text().partition('```python title="relu.py"')[2]
    (tmp_path / "relu.py").write_text(example.partition("```")[0])
    command = [sys.executable, "-m", "opcheck", "audit", "relu.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "accepted     fails: values" in done.stdout, done.stdout + done.stderr
