"""What a sweep or an audit has finished, kept on disk until it ends, so that the same command goes on from there."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.report import digest
from opcheck.report.digest import RunDigest
from opcheck.support.files import write_atomically

SOURCES = (".py", ".cu", ".cuh", ".cpp", ".h", ".so")


class Journal:
    def __init__(self, folder: Path, key: object) -> None:
        """`key` is all that the results depend on."""
        self.folder = folder / f"sweep-{_hashed(repr(key))}"
        self._own: set[Path] = set()  # a command with the same key may have other entries here

    def read(self, entry: str, version: str = "") -> RunDigest | None:
        """Of that version of the entry. None too where the record is damaged, or the files of its findings are gone."""
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            [run] = digest.loads(self._path(entry + version).read_text())
            if all(Path(path).is_file() for finding in run.findings for path in finding.files):
                self._own.add(self._path(entry + version))
                return run
        return None

    def write(self, run: RunDigest, version: str = "") -> None:
        self._own.add(self._path(run.op + version))
        try:
            write_atomically(self._path(run.op + version), digest.dumps([run]))
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}") from None

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._own:
                path.unlink(missing_ok=True)
            self.folder.rmdir()

    def _path(self, entry: str) -> Path:
        return self.folder / f"{_hashed(entry)}.run"  # not .json, which `replay` would take for a case


def version_of_sources(paths: Iterable[Path]) -> str:
    """It changes when one of these files is edited, or a source file in one of these folders."""
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    sources = sorted(file for file in files if file.suffix in SOURCES and file.is_file())
    return _hashed(repr([(file, file.stat().st_mtime_ns) for file in sources]))


def _hashed(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]
