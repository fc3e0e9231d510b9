"""Keeping Python's garbage collector out of start-up. With torch loaded, one collection takes up to a second."""

import contextlib
import gc
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For work that makes little garbage, such as an import."""
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()  # so that even an explicit collection finds nothing to scan
    # Hypothesis looks for the owner of a library's generator, such as trio's, and cannot see a frozen one.
    warnings.filterwarnings("ignore", message="It looks like `register_random`")
    try:
        yield
    finally:
        gc.freeze()  # with the next line, this ages the new objects without a scan
        gc.unfreeze()
        if was_enabled:
            gc.enable()
