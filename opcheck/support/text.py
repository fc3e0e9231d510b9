"""Helpers for text that people read. Importing this does not import torch."""

import math
import shlex
from pathlib import Path

from opcheck.support.interpreter import is_interpreted


def printable(text: str) -> str:
    """Control characters as escapes, so that a user's text cannot steer a terminal or end a comment."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shown_path(path: Path) -> str:
    """Ready to paste into a shell."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def commands(case: Path | str | None, script: Path | str | None) -> dict[str, str]:
    """How to see a failure again."""
    python = "TRITON_INTERPRET=1 python" if is_interpreted() else "python"
    found = {"replay": (f"{python} -m opcheck replay", case), "script": (python, script)}
    return {label: f"{command} {shown_path(Path(path))}" for label, (command, path) in found.items() if path}


def labelled(label: str, lines: list[str]) -> list[str]:
    return [f"  {label if not index else '':<9} {line}" for index, line in enumerate(lines)]


def percent(share: float) -> str:
    """Its size, with two digits and no exponent."""
    value = float(f"{abs(share) * 100:.2g}")  # first, since 0.996 rounds to a number with one decimal less
    return f"{value:.{max(0, 1 - math.floor(math.log10(value)))}f}%" if value else "0%"
