"""How long a verdict on a correct op takes, beside torch's own tools, and how that grows with the search.

python benchmarks/verdict_time.py [--every 20]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAULTS = Path(__file__).parent / "faults"
WITHOUT_COMPILE = """
import importlib, sys, time, torch
sys.path.insert(0, sys.argv[1])
case = importlib.import_module(sys.argv[2])
start = time.perf_counter()
import opcheck
opcheck.check(case.fixed, case.example(), reference=case.reference)
print("VERDICT pass", time.perf_counter() - start)
"""


def verdict_seconds(*args):
    """In a fresh process, timed as score.py times it: from after the case is imported."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, *args], cwd=folder, env=environment, capture_output=True, text=True)
    verdict, seconds = done.stdout.split()[-2:]
    return float(seconds) if verdict == "pass" else None


def first_verdicts(cases):
    def scored(case, tool):
        return verdict_seconds(FAULTS.resolve() / "score.py", case, "--only", "fixed", "--tool", tool)

    ways = {
        "torch's tools": lambda case: scored(case, "torch"),
        "opcheck, compile=True": lambda case: scored(case, "opcheck"),
        "opcheck": lambda case: verdict_seconds("-c", WITHOUT_COMPILE, case.parent, case.stem),
    }
    # The smaller of two runs has warm compiler caches.
    runs = [{name: [way(case), way(case)] for name, way in ways.items()} for case in cases]
    passed = [each for each in runs if all(map(all, each.values()))]  # a false alarm ends early
    print(f"{len(passed)} of {len(runs)} correct ops pass every tester")
    medians = {name: statistics.median(min(each[name]) for each in passed) for name in ways}
    for name, seconds in medians.items():
        print(f"{name:24} {seconds:5.1f} s  {seconds / next(iter(medians.values())):.2f}x", flush=True)


def later_verdicts():
    import torch

    import opcheck

    def timed(x, **options):
        start = time.perf_counter()
        opcheck.check(lambda x: x.softmax(-1) * 2, (x,), reference=lambda x: 2 * x.log_softmax(-1).exp(), **options)
        return time.perf_counter() - start

    small = torch.randn(8, 16)
    timed(small)
    print(f"a later check of a cheap op: {statistics.median(timed(small, seed=seed) for seed in range(5)):.2f} s")
    for count in (250, 500, 1000, 2000, 4000):
        seconds = timed(small, max_examples=count)
        peaks = (resource.getrusage(who).ru_maxrss // 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        print("max_examples={}: {:.1f} s; peak {} MB in the caller, {} MB in a worker".format(count, seconds, *peaks))
    print(f"an example of 16 million elements: {timed(torch.randn(4000, 4000)):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--every", type=int, default=7, help="time every nth of the fault cases")
    cases = [path for path in sorted(FAULTS.resolve().glob("*/*.py")) if "NEEDS_GPU" not in path.read_text()]
    first_verdicts(cases[:: parser.parse_args().every])
    later_verdicts()
