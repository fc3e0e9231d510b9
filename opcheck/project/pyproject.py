"""Reading a user's pyproject.toml, and adding to it without changing a byte of what is there."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError
from opcheck.support.files import write_atomically

Entry = Mapping[str, str | list[str]]
BOM = "\ufeff"
_NAME = r"op[-_]?check"


def locate(folder: Path) -> Path:
    """The nearest file with `[tool.opcheck]`; failing that the nearest pyproject.toml, or where one would go."""
    files = [path for each in (folder, *folder.parents) if os.path.isfile(path := each / "pyproject.toml")]
    return next((path for path in files if table(path) is not None), files[0] if files else folder / "pyproject.toml")


def mentions_opcheck(path: Path) -> bool:
    try:
        data = path.read_bytes().replace(b"\0", b"")  # UTF-16 too, so that it is refused and not ignored
    except OSError:
        return False
    return re.search(_NAME.encode(), data, re.IGNORECASE) is not None


def table(path: Path) -> Any:
    """`[tool.opcheck]`, or None. A file that is not about opcheck is not ours to complain about."""
    if not mentions_opcheck(path):
        return None
    document = _parsed(path, _text(path))
    for header in _headers(document):
        if header != "tool.opcheck" and re.fullmatch(rf"(tools?\.)?{_NAME}", header, re.IGNORECASE):
            raise UsageError(f"{path} has a table [{header}], which opcheck does not read. Name it [tool.opcheck].")
    tools = document.get("tool")
    return tools.get("opcheck") if isinstance(tools, dict) else None


def _headers(document: dict[str, Any]) -> list[str]:
    """The names of the tables in the top two levels."""
    tables = {name: value for name, value in document.items() if isinstance(value, dict)}
    return [*tables, *(f"{name}.{inner}" for name, value in tables.items() for inner in value)]


def append(path: Path, key: str, entries: Sequence[Entry]) -> None:
    """Add entries to an array of tables in `[tool.opcheck]`, in whichever way the file spells that array."""
    from filelock import FileLock

    # Runs on two devices may end at the same moment. The lock is kept out of the user's project.
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"opcheck-{name}.lock"), mode=0o666):
        text = _text(path) if path.exists() else ""
        wanted = _parsed(path, text)
        ours = wanted.setdefault("tool", {}).setdefault("opcheck", {})
        key = next((own for own in ours if own.replace("_", "-") == key), key)
        ours.setdefault(key, []).extend(entries)
        edited = _with_entries(text, key, entries)
        if not _means(edited, wanted):  # an inline table, for one, cannot be added to
            tables = _tables(key, entries)
            raise UsageError(f"cannot add to tool.opcheck.{key} as {path} spells it. Add these:\n\n{tables}")
        _rewrite(path, edited)


def _with_entries(text: str, key: str, entries: Sequence[Entry]) -> str:
    import tomlkit

    bom, text = (BOM, text[1:]) if text.startswith(BOM) else ("", text)
    document = tomlkit.parse(text)
    array = document.get("tool", {}).get("opcheck", {}).get(key)
    if isinstance(array, tomlkit.items.Array):
        array.extend(entries)
        return bom + document.as_string()
    # New tables go at the end. Beside the old ones, tomlkit would put them between a comment and what it is about.
    gap = "\n" if text.endswith("\n") else "\n\n"
    added = (gap if text else "") + _tables(key, entries)
    return bom + text + (added.replace("\n", "\r\n") if "\r\n" in text else added)


def _tables(key: str, entries: Sequence[Entry]) -> str:
    import tomlkit

    return tomlkit.dumps({"tool": {"opcheck": {key: list(entries)}}})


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
    except RecursionError:
        raise UsageError(f"cannot read {path}: its arrays or tables are nested too deeply") from None
