"""Check correct torch functions against independent references. Any finding is a false alarm, or a fault of torch.

python benchmarks/false_alarms.py [--seeds 5] [NAME...]
"""

import argparse
import sys
import tempfile

import correct_ops
import more_correct_ops
import torch

import opcheck

CASES = correct_ops.CASES | {f"more.{name}": case for name, case in more_correct_ops.CASES.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    alarms = 0
    for name in options.names:
        op, example, reference = CASES[name]
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            torch.manual_seed(seed)
            with tempfile.TemporaryDirectory() as folder:
                report = opcheck.check(
                    op, example(), reference=reference, seed=seed, raise_exception=False, folder=folder
                )
            if not report.ok:
                alarms += 1
                print(f"== {name}, seed {seed}\n{report}", flush=True)
    print(f"{len(options.names)} ops, {options.seeds} seeds: {alarms} runs with a finding")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
