"""The options that commands share. One that is left at None takes its value from `[tool.opcheck]`."""

from pathlib import Path
from typing import Annotated

from typer import Option

TARGET = "A built-in spec's name, FILE.py, FILE.py::NAME, or a module."

Compile = Annotated[bool | None, Option("--compile/--no-compile", help="Also run the op through Inductor.")]
Strict = Annotated[
    bool | None,
    Option("--strict/--no-strict", help="Report the limits and assumptions of an inferred spec as findings."),
]
Scope = Annotated[str | None, Option(help="How far to search: example, values, beyond or extreme. Default: extreme.")]
Deterministic = Annotated[bool | None, Option("--deterministic", help="A call must give the same bits every time.")]
BatchInvariant = Annotated[
    list[str] | None,
    Option(help="A row of this axis must get the same bits in any batch. May be repeated.", metavar="ARGUMENT=AXIS"),
]
Device = Annotated[str, Option(help="Where the op runs, such as cpu or cuda.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same run. Default: 0.")]
Effort = Annotated[str | None, Option(help="How hard to search: quick, ci or nightly. Default: ci.")]
MaxExamples = Annotated[int | None, Option(help="Calls to draw for each spec. Default: as many as the effort gives.")]
MaxElements = Annotated[
    int | None, Option(help="The most elements of one tensor. Default: what the device has room for.")
]
Checks = Annotated[list[str] | None, Option("--check", help="Run only this check. May be repeated.")]
Timeout = Annotated[float | None, Option(help="Seconds after which one check of one call counts as hung. Default: 20.")]
Isolation = Annotated[str | None, Option(help="How the op's process is made: auto, fork, template, or none to debug.")]
Jobs = Annotated[
    int | None, Option(help="Cases to run side by side. The findings stay the same. Default: the free cores.")
]
TimeBudget = Annotated[float | None, Option(help="End the run after this long. Default: no limit.", metavar="SECONDS")]
Folder = Annotated[Path | None, Option(help="Where findings are saved. Default: $OPCHECK_DIR or .opcheck.")]

Verbose = Annotated[bool, Option("--verbose", "-v", help="Add each check's counts, and the inputs that were reached.")]
Json = Annotated[Path | None, Option(help="Write the report as JSON.", metavar="FILE")]
Junit = Annotated[Path | None, Option(help="Write the report as JUnit XML.", metavar="FILE")]
Html = Annotated[Path | None, Option(help="Write the report as one HTML page.", metavar="FILE")]
WriteKnown = Annotated[bool, Option("--write-known", help="Add the findings to pyproject.toml as known failures.")]
