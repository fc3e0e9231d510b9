"""Time `opcheck sweep aten`, with the CPU time of every process that it starts. Arguments go to the sweep."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time

PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    # Workers outlive their lanes by a moment. As their adoptive parent, this process is told their times.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    start = time.monotonic()
    status = subprocess.run([sys.executable, "-m", "opcheck", "sweep", "aten", *sys.argv[1:]]).returncode
    wall = time.monotonic() - start
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    cpu = os.times().children_user + os.times().children_system
    print(f"exit status {status}; {wall / 60:.1f} minutes of wall time, {cpu / 60:.1f} of CPU time")


if __name__ == "__main__":
    main()
