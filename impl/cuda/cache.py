"""Machine code on disk. The cache only ever saves time: whatever is wrong with it, the caller compiles again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("IMPL_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opcheck" / "kernels"


def load(key: str) -> bytes | None:
    """The stored cubin, or None if it is absent, unreadable or damaged."""
    try:
        entry = (directory() / key).read_bytes()
    except OSError:
        return None
    cubin, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == checksum else None


def store(key: str, cubin: bytes) -> None:
    """Publishes by a rename, so concurrent processes need no lock and never read half an entry."""
    folder = directory()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private) / key
            draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
            draft.replace(folder / key)
