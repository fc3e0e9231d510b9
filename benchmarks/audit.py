"""How long audits take, with cold caches.

    python benchmarks/audit.py folder SOLUTIONS [OPTIONS OF opcheck audit]
    python benchmarks/audit.py second PROBLEM FIRST SECOND

`folder` times one `opcheck audit`, from the start of its process. `second` gives two Triton solutions of a KernelBench
problem to `opcheck.check_solutions`, in the scope `values`, and then to KernelBench's own `eval_kernel_against_ref`.
Each judge has one process for both. KernelBench's check needs a GPU, and the package `kernelbench`.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR", "OPCHECK_DIR"


def with_cold_caches(*arguments: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = os.environ | dict.fromkeys(CACHES, folder)
        output = subprocess.PIPE if capture else None
        return subprocess.run([sys.executable, *arguments], env=environment, stdout=output, text=True)


def time_a_folder(*arguments: str) -> None:
    start = time.perf_counter()
    with_cold_caches(__file__, "audit", *arguments)
    print(f"The audit took {time.perf_counter() - start:.0f} s on {os.cpu_count()} cores.")


def audit(*arguments: str) -> None:
    from opcheck.cli import app

    show_the_stages()
    app(["audit", *arguments])


def show_the_stages() -> None:
    logger = logging.getLogger("opcheck.audit")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.DEBUG)


def opchecks_judge(problem: str) -> Callable[[str], str]:
    import opcheck

    def judge(solution: str) -> str:
        [run] = opcheck.check_solutions(solution, problem, scope="values", raise_exception=False).runs
        return "passes" if run.ok else "fails" if run.findings else f"not checked: {run.unchecked}"

    show_the_stages()
    return judge


def kernelbenchs_judge(problem: str) -> Callable[[str], str]:
    from kernelbench.eval import eval_kernel_against_ref  # type: ignore[import-not-found]

    def judge(solution: str) -> str:
        sources = Path(problem).read_text(), Path(solution).read_text()
        result = eval_kernel_against_ref(*sources, num_correct_trials=5, backend="triton", device=0)
        return "accepted" if result and result.correctness else "rejected"

    return judge


JUDGES = {"opcheck": opchecks_judge, "KernelBench": kernelbenchs_judge}


def time_one_judge(name: str, problem: str, *solutions: str) -> None:
    judge, rows = JUDGES[name](problem), []
    for solution in solutions:
        start = time.perf_counter()
        rows.append((judge(solution), time.perf_counter() - start))
    print(json.dumps(rows))


def time_a_second_solution(problem: str, first: str, second: str) -> None:
    seconds = {}
    for name in JUDGES:
        done = with_cold_caches(__file__, "judge", name, problem, first, second, capture=True)
        if done.returncode:
            sys.exit(f"{name} could not judge the solutions of {problem}.")
        rows = json.loads(done.stdout.splitlines()[-1])
        seconds[name] = rows[-1][1]
        print(f"{name:12}", ", then ".join(f"{took:.2f} s ({verdict})" for verdict, took in rows), flush=True)
    ratio = seconds["opcheck"] / seconds["KernelBench"]
    print(f"{Path(problem).stem}: the second solution takes {ratio:.2f} times as long as KernelBench's check.")


COMMANDS: dict[str, Callable[..., None]] = {
    "folder": time_a_folder,
    "second": time_a_second_solution,
    # What those two run in their processes.
    "audit": audit,
    "judge": time_one_judge,
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    COMMANDS[sys.argv[1]](*sys.argv[2:])
