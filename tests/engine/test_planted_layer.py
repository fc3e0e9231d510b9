"""Faults planted in copies of the real 2:4 layer are found by its own spec, shrink, replay, and go when mended."""

import json
import math
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OPS, VIEWS = "impl/semi_structured/ops.py", "impl/semi_structured/views.py"
FALLBACK = "return fallback.linear(x, slab_of, features, bias, activation, alpha)"
# With few rows, the CPU's own kernel takes the place of that path.
NATIVE = "impl/semi_structured/backends/native.py"
KERNEL = "return finish(cpu.multiply(x, values, metadata, features), bias, activation, alpha).to(x.dtype)"

# name: (file, right text, wrong text, the check that finds it, the most elements in any input)
FAULTS = {
    "the transpose keeps its shape": (
        VIEWS,
        "_view(self, self.shape[::-1], self.stride()[::-1], flip=True)",
        "_view(self, self.shape, self.stride(), flip=True)",
        "dense",
        4,
    ),
    "the meta function hides transposed strides": (
        OPS,
        FALLBACK,
        FALLBACK.replace("return", "y =") + "\n    return y.mT.contiguous().mT if y.dim() > 1 else y",
        "fake",
        33 * 4,  # up to 32 rows, the op takes another path
    ),
    "there is no meta function": (
        OPS,
        '_linear, "CompositeExplicitAutograd")\n'
        '_library.impl("semi_structured_unpack", _unpack, "CompositeExplicitAutograd")\n'
        "torch.library.register_fake(linear, _fake_linear, lib=_library)",
        '_linear, "CPU")',
        "compile",
        4,
    ),
    "strides are ignored": (
        NATIVE,
        KERNEL,
        f"x = x.as_strided(x.shape, x.new_empty(x.shape).stride())\n    {KERNEL}",
        "layout",
        8,
    ),
    "a padded tail is dropped": (
        NATIVE,
        KERNEL,
        KERNEL.replace("return", "y =")
        + "\n    if y.numel():\n        flat = y.view(-1, features)"
        + "\n        flat[max(len(flat) // 8, 1) * 8 :] = 0\n    return y",
        "dense",
        40,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault(fault, python, project):
    file, right, wrong, check, most = FAULTS[fault]
    shutil.copytree(ROOT / "impl", project / "impl", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "specs/linear.py", project / "layer.py")
    source = (project / file).read_text()
    assert source.count(right) == 1
    (project / file).write_text(source.replace(right, wrong))

    compiling = ["--compile", "--max-examples", 20] if check == "compile" else ["--max-examples", 60]
    done = python("-m", "opcheck", "run", "layer.py::linear", "--json", "report.json", *compiling)
    assert done.returncode == 1, done.stdout + done.stderr
    finding = json.loads((project / "report.json").read_text())["findings"][0]
    assert finding["check"] == check, done.stdout
    inputs = json.loads(Path(finding["case"]).read_text())["calls"][-1]["inputs"]
    assert max(math.prod(tensor["shape"]) for tensor in inputs.values() if tensor) <= most, done.stdout

    def statuses():
        replayed = python("-m", "opcheck", "replay", finding["case"])
        return replayed.returncode, python(finding["script"], cwd=project.parent).returncode

    assert statuses() == (1, 1)
    (project / file).write_text(source)
    assert statuses() == (0, 0)
