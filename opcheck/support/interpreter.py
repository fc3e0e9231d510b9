"""Triton's interpreter. Repro scripts embed this."""

import os


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
