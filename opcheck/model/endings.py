"""The exceptions with which a check ends a case. Repro scripts embed them."""

from __future__ import annotations

from typing import Any

from opcheck.model.kinds import Kind, Raises, SkipKind


class Fault(AssertionError):
    """The op is wrong."""

    def __init__(self, kind: Kind | Raises, message: str, evidence: Any = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.evidence = evidence


class Skip(Exception):
    """The check has no verdict on this case, for the reason given."""

    def __init__(self, reason: str, kind: SkipKind = SkipKind.NOT_APPLICABLE) -> None:
        super().__init__(reason)
        self.kind = kind


class Outside(Skip):
    """The input is outside the op's domain."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, SkipKind.OUTSIDE)
