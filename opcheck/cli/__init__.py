"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

import sys

import typer

from opcheck.cli import audit, commands, sweep
from opcheck.errors import UsageError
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


def main() -> None:
    try:
        with sigterm_as_interrupt():
            app(prog_name="opcheck")
    except UsageError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(2)
