"""Writing files so that a reader, or a crash, never sees half of one."""

import os
import uuid
from pathlib import Path

from opcheck.errors import UsageError


def write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would replace
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Refuse, before a long run, a file that could not be written after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        return
    trial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        write_atomically(trial, "")
        trial.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def default_folder() -> Path:
    """Where findings are saved."""
    return Path(os.environ.get("OPCHECK_DIR") or ".opcheck").absolute()
