"""Reading a user's pyproject.toml, and adding to it without changing a byte of what is there."""

from __future__ import annotations

import codecs
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError
from opcheck.files import write_atomically

Entry = Mapping[str, str | list[str]]
BOM = "\ufeff"


def locate(folder: Path) -> Path:
    """The nearest file with `[tool.opcheck]`; failing that the nearest pyproject.toml, or where one would go."""
    files = [path for each in (folder, *folder.parents) if os.path.isfile(path := each / "pyproject.toml")]
    return next((path for path in files if table(path) is not None), files[0] if files else folder / "pyproject.toml")


def mentions_opcheck(path: Path) -> bool:
    try:
        return b"opcheck" in path.read_bytes().replace(b"\0", b"")  # UTF-16 too, so that it is refused and not ignored
    except OSError:
        return False


def table(path: Path) -> Any:
    """`[tool.opcheck]`, or None. A file that is not about opcheck is not ours to complain about."""
    if not mentions_opcheck(path):
        return None
    tools = _parsed(path, _text(path)).get("tool")
    return tools.get("opcheck") if isinstance(tools, dict) else None


def append(path: Path, key: str, entries: Sequence[Entry]) -> None:
    """Add entries to an array of tables in `[tool.opcheck]`, in whichever way the file spells that array."""
    text = _text(path) if path.exists() else ""
    wanted = _parsed(path, text)
    ours = wanted.setdefault("tool", {}).setdefault("opcheck", {})
    key = next((own for own in ours if own.replace("_", "-") == key), key)
    before = ours.get(key, [])
    for edited, array in _edits(text, key, before, list(entries)):
        ours[key] = array
        if _means(edited, wanted):
            return _rewrite(path, edited)
    raise UsageError(f"cannot add to tool.opcheck.{key} as {path} spells it. Add these:\n\n{_tables(key, entries)}")


def _edits(text: str, key: str, before: list[Entry], entries: list[Entry]) -> Iterator[tuple[str, list[Entry]]]:
    """Edits that may be right, each with the array that it should give. Parsing the result decides."""
    newline = "\r\n" if "\r\n" in text else "\n"
    gap = "" if not text.removeprefix(BOM) else "\n" if text.endswith("\n") else "\n\n"
    yield text + (gap + _tables(key, entries)).replace("\n", newline), before + entries
    inline = "".join(f"{newline}    {{ {', '.join(_pairs(entry))} }}," for entry in entries)
    for opening in re.finditer(rf"""{re.escape(key)}["']?\s*=\s*\[""", text):
        yield text[: opening.end()] + inline + text[opening.end() :], entries + before


def _means(text: str, document: dict[str, Any]) -> bool:
    try:
        return tomllib.loads(text.removeprefix(BOM)) == document
    except tomllib.TOMLDecodeError:
        return False


def _rewrite(path: Path, text: str) -> None:
    try:
        mode = path.stat().st_mode if path.exists() else None
        write_atomically(path, text)
        if mode is not None:
            path.chmod(mode)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _tables(key: str, entries: Sequence[Entry]) -> str:
    return "\n".join("\n".join([f"[[tool.opcheck.{key}]]", *_pairs(entry), ""]) for entry in entries)


def _pairs(entry: Entry) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in entry.items()]


def _value(value: str | list[str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    escaped = ("\\" + c if c in '"\\' else c if c.isprintable() else f"\\U{ord(c):08X}" for c in value)
    return f'"{"".join(escaped)}"'


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        line = data.count(b"\n", 0, error.start) + 1
        problem = "it is UTF-16" if wide else f"line {line} is not UTF-8"
        raise UsageError(f"cannot read {path}: {problem}. Save it as UTF-8, as TOML requires.") from None


def _parsed(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text.removeprefix(BOM))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
