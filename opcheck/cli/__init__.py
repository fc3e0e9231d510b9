"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli import audit, commands, sweep
from opcheck.errors import UsageError
from opcheck.support.files import require_writable
from opcheck.support.interrupts import sigterm_as_interrupt

app = typer.Typer(
    help="Find the input that breaks a PyTorch operator. Exit status: 0 nothing found, 1 findings, 2 no verdict.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(commands.run)
app.command("list")(commands.list_specs)
app.command()(commands.replay)
app.command()(audit.audit)
app.command()(sweep.sweep)


@app.callback()
def start(
    log: Annotated[Path | None, typer.Option(help="Write why each call was drawn or skipped.", metavar="FILE")] = None,
) -> None:
    if log:
        require_writable(log)
        logger = logging.getLogger("opcheck")
        logger.addHandler(logging.FileHandler(log, "w", encoding="utf-8", errors="backslashreplace"))
        logger.setLevel(logging.DEBUG)


def main() -> None:
    try:
        with sigterm_as_interrupt():
            app(prog_name="opcheck")
    except UsageError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(2)
