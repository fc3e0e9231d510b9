"""A library's own autotuner, under Triton's interpreter."""

import pytest

pytest.importorskip("triton")

LIBRARY = """
import pathlib, triton, triton.language as tl

class RemembersOnDisk(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        if len(self.configs) > 1:
            pathlib.Path("tuned.txt").write_text("a choice")
        return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())

@triton.jit
def tiles(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < (count // BLOCK * BLOCK if BLOCK == 16 else count)
    tl.store(target + places, 2 * tl.load(source + places, inside), inside)

configs = [triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 16})]
tuned = RemembersOnDisk(tiles, tiles.arg_names, configs, [], None, None)

def double(x):
    y = x.new_zeros(x.shape)
    tuned[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](x.contiguous(), y, y.numel())
    return y
"""

SCRIPT = """
import torch, triton, opcheck
{early}

def op(x):
    import library
    return library.double(x)

options = dict(checks=["dense", "config"], dtypes=[torch.float32], max_examples=12, raise_exception=False)
report = opcheck.check(op, (torch.randn(4, 8),), reference=lambda x: x * 2, **options)
print([finding.check for finding in report.findings], report)
"""


@pytest.mark.parametrize("early", ["import library", ""], ids=["imported first", "imported by the op"])
@pytest.mark.slow
def test_its_configs_are_tried_and_its_cache_is_left_alone(project, cold_python, monkeypatch, early):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (project / "library.py").write_text(LIBRARY)
    (project / "script.py").write_text(SCRIPT.format(early=early))
    done = cold_python("script.py")
    assert done.stdout.startswith("['config']") and "BLOCK=16" in done.stdout, done.stdout + done.stderr
    assert not (project / "tuned.txt").exists()
