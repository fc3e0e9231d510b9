"""What a sweep or an audit has finished, kept on disk until it ends, so that the same command goes on from there."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.files import write_atomically
from opcheck.reporting import digest
from opcheck.reporting.digest import RunDigest


class Journal:
    def __init__(self, folder: Path, key: object) -> None:
        """`key` is all that the results depend on."""
        self.folder = folder / f"sweep-{_hashed(repr(key))}"

    def read(self, entry: str, version: str = "") -> RunDigest | None:
        """Of that version of the entry. None too where the record is damaged, or the files of its findings are gone."""
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            [run] = digest.loads(self._path(entry + version).read_text())
            if all(Path(path).is_file() for finding in run.findings for path in finding.files):
                return run
        return None

    def write(self, run: RunDigest, version: str = "") -> None:
        try:
            write_atomically(self._path(run.op + version), digest.dumps([run]))
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}") from None

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, entry: str) -> Path:
        return self.folder / f"{_hashed(entry)}.run"  # not .json, which `replay` would take for a case


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
