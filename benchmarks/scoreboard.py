"""Judge every fault case, its correct twin, the ladder and the false-alarm set, and compare with verdicts.csv.

    python benchmarks/scoreboard.py                      all that this machine can run
    python benchmarks/scoreboard.py layout/ ladder/      those whose names hold one of these
    python benchmarks/scoreboard.py --sample 20          a seeded sample, as in CI
    python benchmarks/scoreboard.py --write              and store the verdicts

The exit status is 1 if a verdict is worse than the stored one.
"""

import argparse
import csv
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import opcheck

HERE = Path(__file__).resolve().parent
TABLE = HERE / "verdicts.csv"
sys.path += [str(folder) for folder in (HERE / "ladder", *(HERE / "faults").glob("*/"))]

# From the best verdict to the worst. Any other, such as "no verdict", is worse than these.
FOR_A_WRONG_OP = ("finding", "assumption", "pass")
FOR_A_RIGHT_OP = ("pass", "assumption", "finding")
# The false-alarm set's functions in which torch is wrong on every CPU. docs/faults-found.md has their faults.
WRONG_IN_TORCH = {"conv1d", "index_add", "layer_norm_half", "mse_loss_half"}
WRONG_IN_TORCH |= {"more.conv1d", "more.instance_norm_module", "more.layer_norm_fp16"}


@dataclass(frozen=True)
class Entry:
    name: str
    is_wrong: bool
    make: Callable  # gives the op, its example, its reference and the options
    needs_gpu: bool = False

    def rank(self, verdict):
        order = FOR_A_WRONG_OP if self.is_wrong else FOR_A_RIGHT_OP
        if verdict == "assumption" and not self.is_wrong:  # a right op may rely on what its example shows
            return 0
        return order.index(verdict) if verdict in order else len(order)


def fault_cases():
    def make(path, variant):
        case = importlib.import_module(path.stem)
        options = {"compile": getattr(case, "COMPILE", False)}
        options |= {
            "batch_invariant": getattr(case, "INVARIANT", None),
            "examples": getattr(case, "more_examples", list)(),
        }
        return getattr(case, variant), case.example(), case.reference, options

    for path in sorted(HERE.glob("faults/*/*.py")):
        needs_gpu = "NEEDS_GPU = True" in path.read_text()
        for variant in ("broken", "fixed"):
            name = f"{path.parent.name}/{path.stem}:{variant}"
            yield Entry(name, variant == "broken", functools.partial(make, path, variant), needs_gpu)


def ladder():
    from families import FAMILIES
    from score import SCALE, options_for, rungs

    def make(op, family, dtype):
        _, reference, shapes, _, _ = family
        return op, [torch.randn(shape, dtype=dtype) for shape in shapes], reference, options_for(dtype)

    for name, family in FAMILIES.items():
        for dtype in SCALE:
            for label, op, is_right in rungs(family, dtype):
                full_name = f"ladder/{name}:{str(dtype).removeprefix('torch.')} {label.strip()}"
                yield Entry(full_name, not is_right, functools.partial(make, op, family, dtype))


def false_alarms():
    from false_alarms import CASES

    def make(op, example, reference):
        return op, example(), reference, {}

    for name, case in CASES.items():
        yield Entry(f"correct/{name}", name in WRONG_IN_TORCH, functools.partial(make, *case))


def judge(entry, seed, answer):
    """In a process of its own, and in an empty folder."""
    os.setsid()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        torch.manual_seed(seed)
        op, example, reference, options = entry.make()
        report = opcheck.check(op, example, reference=reference, seed=seed, raise_exception=False, **options)
        verdict = "assumption" if getattr(report, "assumptions", None) else "pass"
        answer.send(("finding" if report.findings else verdict if report.ok else "not checked", str(report)))


def verdicts(entries, options):
    """Each entry with its verdict, its report and its seconds, as they finish."""
    waiting, running = list(reversed(entries)), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            entry = waiting.pop()
            process = multiprocessing.get_context("fork").Process(target=judge, args=(entry, options.seed, theirs))
            process.start()
            theirs.close()
            running[ours] = entry, process, time.monotonic()
        ready = multiprocessing.connection.wait(list(running), timeout=1)
        for pipe, (entry, process, start) in list(running.items()):
            seconds = time.monotonic() - start
            if pipe not in ready and seconds < options.timeout:
                continue
            try:
                verdict, report = pipe.recv() if pipe in ready else ("no verdict", "")
            except EOFError:
                verdict, report = "no verdict", ""
            process.join(5 * (pipe in ready))
            if process.is_alive():
                os.killpg(process.pid, signal.SIGKILL)
            del running[pipe]
            yield entry, verdict, report, seconds


def chosen_entries(options):
    entries = [*fault_cases(), *ladder(), *false_alarms()]
    entries = [entry for entry in entries if torch.cuda.device_count() or not entry.needs_gpu]
    entries = [entry for entry in entries if any(part in entry.name for part in options.names or [""])]
    return random.Random(0).sample(entries, options.sample) if options.sample else entries


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--sample", type=int, metavar="COUNT")
    parser.add_argument("--seed", type=int, default=0, help="of the search; the table is for 0")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one verdict")
    parser.add_argument("--reports", type=Path, metavar="FOLDER", help="keep each report there")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    opcheck.check  # noqa: B018  (imported once, for every fork)
    with TABLE.open(newline="") as file:
        stored = dict(csv.reader(file))

    found, totals, worse = {}, Counter(), 0
    for entry, verdict, report, seconds in verdicts(chosen_entries(options), options):
        found[entry.name], before = verdict, stored.get(entry.name)
        change = entry.rank(verdict) - entry.rank(before) if before else entry.rank(verdict)
        remark = f"{'WORSE' if change > 0 else 'better'}; it was: {before}" if change else ""
        print(f"{entry.name:72}{verdict:12}{seconds:6.1f} s  {remark}".rstrip(), flush=True)
        group = entry.name.partition("/")[0] if entry.name.startswith(("ladder/", "correct/")) else "faults"
        totals[group, "wrong ops" if entry.is_wrong else "right ops", verdict] += 1
        worse += change > 0
        if options.reports:
            options.reports.mkdir(parents=True, exist_ok=True)
            (options.reports / f"{entry.name.replace('/', '.')}.txt").write_text(report)
    for (group, ops, verdict), count in sorted(totals.items()):
        print(f"{group:8}{ops:11}{verdict:12}{count:4}")
    print(f"{len(found) - worse} passed, {worse} failed")
    if options.write:
        with TABLE.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(sorted((stored | found).items()))
    return int(worse > 0 or not found)


if __name__ == "__main__":
    sys.exit(main())
