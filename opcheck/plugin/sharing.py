"""Under xdist, the items that share a search may land on several workers. One searches, and the others read that."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opcheck.report.digest import RunDigest

_FOLDER = pytest.StashKey[str]()
_INPUT = "opcheck_searches"


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if _FOLDER not in node.config.stash:
        folder = tempfile.TemporaryDirectory(prefix="opcheck-searches-", ignore_cleanup_errors=True)
        node.config.add_cleanup(folder.cleanup)
        node.config.stash[_FOLDER] = folder.name
    node.workerinput[_INPUT] = node.config.stash[_FOLDER]


def searched_once(config: pytest.Config, name: str, search: Callable[[], RunDigest]) -> RunDigest:
    """What the search of this name gives. It waits for another worker that has begun it."""
    from filelock import FileLock

    from opcheck.report import digest
    from opcheck.support.files import write_atomically

    folder = getattr(config, "workerinput", {}).get(_INPUT)
    if not (folder and Path(folder).is_dir()):  # there is no xdist, or this worker is on another machine
        return search()
    path = Path(folder, hashlib.sha256(ascii(name).encode()).hexdigest())
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_atomically(path, digest.dumps([search()]))
        [run] = digest.loads(path.read_text())
    return run
