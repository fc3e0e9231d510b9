"""Run opcheck on public libraries, and each finding's script where opcheck cannot be imported.

    python benchmarks/libraries/run.py [PREFIX...]

It needs torchvision, torchaudio, kornia, torchao and optimum-quanto. A prefix, such as `kornia`, picks some targets.
"""

import argparse
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from public_ops import LIBRARIES
from public_subclasses import SUBCLASSES

import opcheck

WITHOUT_OPCHECK = "import runpy, sys; sys.modules['opcheck'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


def targets(prefixes: list[str]) -> Iterator[tuple[str, Callable[..., opcheck.Report]]]:
    for library, examples in LIBRARIES.items():
        if any(prefix.partition(".")[0] in ("", library) for prefix in prefixes):
            torch.manual_seed(0)
            for name, (op, args) in examples().items():
                name = f"{library}.{name}"
                yield name, functools.partial(opcheck.check, op, args, name=name)
    for name, (make, options) in SUBCLASSES.items():
        example = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
        yield name, functools.partial(checked_subclass, make, example, **options)


def checked_subclass(make: Callable, example: torch.Tensor, **options: object) -> opcheck.Report:
    make(example.clone())  # imports its library once, and not in every worker
    return opcheck.check_subclass(make, example, **options)


def confirmation(script: Path | None) -> str:
    if script is None:
        return "no script"
    done = subprocess.run([sys.executable, "-c", WITHOUT_OPCHECK, script], capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if line.partition(":")[0].endswith(("Error", "Fault"))]
    return (
        f"script fails: {(errors or [f'status {done.returncode}'])[-1][:150]}" if done.returncode else "SCRIPT PASSES"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--no-scripts", action="store_true", help="do not run the repro scripts")
    arguments = parser.parse_args()
    for name, check in targets(arguments.prefixes):
        if not name.startswith(tuple(arguments.prefixes)):
            continue
        try:
            report = check(raise_exception=False)
        except opcheck.UsageError as error:
            print(f"== {name}: not checked: {error}", flush=True)
            continue
        print(f"== {name}: {str(report).splitlines()[-1]}", flush=True)
        for finding in report.findings:
            print(
                f"[{finding.check}] {finding.message}\n{finding.minimal.call.describe()}\n{finding.script}", flush=True
            )
            if not arguments.no_scripts:
                print(confirmation(finding.script), flush=True)


if __name__ == "__main__":
    main()
