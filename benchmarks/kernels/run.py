"""Time opcheck.check on public GPU kernels, each with one example, a short reference, no options and cold caches.

    python benchmarks/kernels/run.py real_kernels varied_kernels    whole lists, a line for each kernel
    python benchmarks/kernels/run.py round_1:liger_jsd              one kernel of a list

It needs a GPU, and what make_site.sh packs on PYTHONPATH. The reports go to --out.
"""

import argparse
import importlib
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


def check_here(target):
    import opcheck

    module, name = target.split(":")
    torch.manual_seed(0)
    op, args, kwargs, reference, *options = importlib.import_module(module).KERNELS[name]()
    start = time.monotonic()
    report = opcheck.check(op, args, kwargs, reference=reference, raise_exception=False, **dict(*options))
    verdict = "pass" if report.ok else "findings" if report.findings else "unchecked"
    print(report)
    print(f"VERDICT {time.monotonic() - start:6.1f} s  {verdict:10}{[f.check for f in report.findings]}")


def check_in_a_process(target, given):
    """Returns the seconds to the verdict, or the limit if none came."""
    path = given.out / f"{target.replace(':', '.')}.log"
    timeout = ["timeout", "--signal=INT", "--kill-after=15", str(given.limit)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold, path.open("w") as log:
        caches = {"TRITON_CACHE_DIR": cold, "TORCHINDUCTOR_CACHE_DIR": cold, "OPCHECK_DIR": str(path.with_suffix(""))}
        command = [*timeout, sys.executable, __file__, target, "--here", *["--debug"] * given.debug]
        subprocess.run(command, stdout=log, stderr=log, env=os.environ | caches | {"OMP_NUM_THREADS": "1"})
    verdicts = [line.removeprefix("VERDICT ") for line in path.read_text().splitlines() if line.startswith("VERDICT ")]
    print(f"{target:44}", verdicts[-1] if verdicts else "no verdict", flush=True)
    return float(verdicts[-1].split()[0]) if verdicts else given.limit


def targets_in(name):
    return [name] if ":" in name else [f"{name}:{kernel}" for kernel in importlib.import_module(name).KERNELS]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="LIST[:KERNEL]")
    parser.add_argument("--jobs", type=int, default=4, help="kernels side by side")
    parser.add_argument("--limit", type=int, default=240, help="seconds for one kernel")
    parser.add_argument("--out", type=Path, default=Path("kernel_reports"))
    parser.add_argument("--here", action="store_true", help="check one kernel in this process, and print its report")
    parser.add_argument("--debug", action="store_true", help="log each call, with the time")
    given = parser.parse_args()
    if given.here:
        logging.basicConfig(format="[%(relativeCreated)d ms] %(message)s")
        logging.getLogger("opcheck").setLevel(logging.DEBUG if given.debug else logging.WARNING)
        return check_here(given.names[0])
    given.out.mkdir(parents=True, exist_ok=True)
    targets = [target for name in given.names for target in targets_in(name)]
    with ThreadPoolExecutor(given.jobs) as pool:
        seconds = list(pool.map(lambda target: check_in_a_process(target, given), targets))
    print(f"{len(seconds)} kernels: median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
