"""What a dead worker costs on a GPU. Each figure is from a fresh process with a cold Triton cache.

python benchmarks/workers.py
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "tests" / "ops"
# As a library does that asks for the GPU's properties, or makes a table there, when it is imported.
STARTS_CUDA = """
import torch
from triton_ops import right

TABLE = torch.arange(4, device="cuda")

def op(x):
    return right(x)
"""
REPLACEMENTS = 12


def replacements(op):
    """From one worker's death until the next has the op and a running GPU. The spares get no rest in between."""
    from opcheck import Spec
    from opcheck.engine import Settings

    settings, seconds = Settings(device="cuda"), []
    with settings.workers(Spec(op)) as workers:
        worker = workers.new()
        for _ in range(1 + REPLACEMENTS):
            start = time.perf_counter()
            worker.close()
            worker.start()
            seconds.append(time.perf_counter() - start)
    assert not workers.notes, workers.notes
    first, *later = seconds
    return f"first {first:.1f} s; replacements: median {statistics.median(later):.2f} s, slowest {max(later):.2f} s"


def replacement():
    return replacements(importlib.import_module("triton_ops").right)


def replacement_when_an_import_starts_cuda():
    Path("starts_cuda.py").write_text(STARTS_CUDA)
    return replacements(importlib.import_module("starts_cuda").op)


def illegal_access():
    """The whole verdict: inference, the search, shrinking and confirming."""
    import torch

    from opcheck import check

    op, example = importlib.import_module("triton_ops").reads_far_away, (torch.randn(8, 32, device="cuda"),)
    start = time.perf_counter()
    (finding,) = check(op, example, reference=lambda x: x * 2, raise_exception=False).findings
    return f"{time.perf_counter() - start:.1f} s to a {finding.kind} at {list(finding.args[0].shape)}"


MEASURES = {each.__name__: each for each in (replacement, replacement_when_an_import_starts_cuda, illegal_access)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=MEASURES, help="measure this one, in this process")
    if name := parser.parse_args().only:
        sys.path += [str(KERNELS), os.getcwd()]
        print(f"{name.replace('_', ' ')}: {MEASURES[name]()}")
    else:
        for name in MEASURES:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, Path(__file__).resolve(), "--only", name]
                subprocess.run(command, cwd=folder, env=os.environ | {"TRITON_CACHE_DIR": folder}, check=True)
