"""Time `python -m opcheck run linear --compile` with cold caches, and sample the memory of all its processes.

python benchmarks/main_job.py        (Linux)
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def megabytes(root):
    """The proportional set size of a process and its descendants, so that pages shared by a fork count once."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family, total = [root], 0
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under the temporary folder, whatever its cache folder is.
        environment = os.environ | {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, "-m", "opcheck", "run", "linear", "--compile", "--json", "report.json"]
        start, peak = time.perf_counter(), 0.0
        job = subprocess.Popen(command, cwd=folder, env=environment)
        while job.poll() is None:
            peak = max(peak, megabytes(job.pid))
            time.sleep(0.2)
        seconds = time.perf_counter() - start
        passed = {row["check"]: row["passed"] for row in json.loads(Path(folder, "report.json").read_text())["checks"]}
    print(f"{seconds:.0f} s, {peak:.0f} MB at the peak, {passed['dense']} dense cases, {passed['compile']} compiled")
    return job.returncode


if __name__ == "__main__":
    sys.exit(main())
