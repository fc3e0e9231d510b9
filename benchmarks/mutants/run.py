"""Make small changes to public Triton kernels and their launchers, and count those that opcheck catches.

    TRITON_INTERPRET=1 python benchmarks/mutants/run.py              every kernel, on the CPU
    python benchmarks/mutants/run.py --device cuda --out gpu.csv
    python benchmarks/mutants/run.py fla_hgrn --survivors            those of --out again, with changes and reports

It needs what ../kernels/make_site.sh packs on PYTHONPATH. Rows that --out already has are kept, so delete the file
for a fresh run. opcheck gets one example, a reference and no options, and is stopped at its first finding.
A mutant on which it reaches --limit has no verdict, and counts as a survivor. The stored table was made on the CPU
with limits of up to 120 s; a whole run of opcheck takes the interpreter 20 to 180 s.
"""

import argparse
import difflib
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

import behaviour
import finding
import table
import torch
from interpreter import stub_the_gpu
from operators import sample
from process import in_a_process
from subjects import SUBJECTS


class Original:
    """A subject as it is published, which its mutants are held against."""

    def __init__(self, name, device, limit):
        self.subject, self.device, self.limit = SUBJECTS[name], device, limit
        self.source = Path(importlib.import_module(self.subject.module).__file__).read_text()
        if (usual := self.ask(behaviour.assert_close, self.source)) != "passes":
            raise SystemExit(f"{name} itself does not pass on its example: {usual}")
        self.results = self.ask(behaviour.sound_results, self.source)
        self.own_findings = set()

    def ask(self, judge, source, *args, **options):
        return in_a_process(judge, source, self.subject, self.device, *args, **options)

    def first_finding(self, source):
        """A finding whose saved case fails on the original too does not count, and the search starts again."""
        while True:
            with tempfile.TemporaryDirectory() as folder:
                where = {"folder": Path(folder), "seconds": self.limit, "on_death": (table.NO_VERDICT, "", None, None)}
                verdict, report, key, case = self.ask(finding.first, source, self.own_findings, **where)
                if not case or self.ask(finding.is_absent, self.source, case, **where | {"on_death": False}):
                    return verdict, report
            print(f"The original has {verdict} too:\n{report}")
            self.own_findings.add(key)

    def judge(self, mutant, even_unchanged):
        """The mutant's columns of the table, and an account for a reader."""
        source = mutant.applied(self.source)
        change = "\n".join([*difflib.unified_diff(self.source.splitlines(), source.splitlines(), n=0, lineterm="")][2:])
        row = {"assert_close": self.ask(behaviour.assert_close, source, on_death="crash")}
        if row["assert_close"] in table.TRIVIAL:
            return row, change
        row["changes_behaviour"], call = self.ask(behaviour.first_change, source, self.results, on_death=("crash", ""))
        if not (even_unchanged or table.changes(row)):
            return row, change
        start = time.monotonic()
        row["opcheck"], report = self.first_finding(source)
        return row | {"seconds": f"{time.monotonic() - start:.1f}"}, f"{change}\nDiffers on: {call}\n{report}"


def is_due(row, given):
    if given.survivors:
        return row and table.survived(row)
    return not row or (given.unchanged and row["changes_behaviour"] == "no" and not row["opcheck"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="KERNEL", default=[*SUBJECTS])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--count", type=int, default=28, help="mutants of each kernel")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.csv"))
    parser.add_argument("--limit", type=float, default=300, help="seconds for opcheck on one mutant")
    parser.add_argument("--unchanged", action="store_true", help="run opcheck also where no change was seen")
    parser.add_argument("--survivors", action="store_true", help="judge the survivors in --out again")
    parser.add_argument("--verbose", action="store_true", help="print each change and each report")
    given = parser.parse_args()
    if (given.device == "cpu") != (os.environ.get("TRITON_INTERPRET") == "1"):
        parser.error("set TRITON_INTERPRET=1 for the CPU, and not for a GPU")
    if given.device == "cpu":
        stub_the_gpu()
        torch.set_num_threads(1)
        for module in ("torch._inductor.config", "torch.fx.experimental.symbolic_shapes"):
            importlib.import_module(module)  # or each fork would
    sys.stdout.reconfigure(line_buffering=True)
    rows = table.read(given.out)
    for name in given.names:
        original = Original(name, given.device, given.limit)
        for mutant in sample(original.source, original.subject.unreached, given.count, given.seed):
            key = name, mutant.operator, mutant.place
            if is_due(rows.get(key), given):
                row, account = original.judge(mutant, given.unchanged)
                rows[key] = dict.fromkeys(table.COLUMNS, "") | dict(zip(table.COLUMNS, key)) | row
                table.write(given.out, rows)
                print(" ".join(rows[key].values()) + f"\n{account}\n" * (given.verbose or given.survivors))
    print(table.summary([*rows.values()]))


if __name__ == "__main__":
    main()
