"""The exceptions with which a check ends a case. Repro scripts embed them."""

from __future__ import annotations

from typing import Any, NamedTuple

from opcheck.model.kinds import Kind, Raises, SkipKind


class Advice(NamedTuple):
    """How to declare that a failure is by design. It is given only once it has been seen to work."""

    opening: str  # such as "If that is meant"
    option: str  # of `opcheck.check`
    value: Any
    in_a_spec: str = ""  # what to give to whom in a written spec, if that is not this option of the spec itself


MAY_BE_RANDOM = Advice("If the op is meant to be random", "random", True)


class Fault(AssertionError):
    """The op is wrong."""

    def __init__(self, kind: Kind | Raises, message: str, evidence: Any = None, advice: Advice | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.evidence = evidence
        self.advice = advice
        self.context: Any = None  # what the check needs for its repro, or to tell its faults apart


class Skip(Exception):
    """The check has no verdict on this case, for the reason given."""

    def __init__(self, reason: str, kind: SkipKind = SkipKind.NOT_APPLICABLE) -> None:
        super().__init__(reason)
        self.kind = kind


class Outside(Skip):
    """The input is outside the op's domain."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, SkipKind.OUTSIDE)


class GivenUp(BaseException):
    """The run cannot afford this call. It passes through the handlers of the op, the reference and the checks."""

    kind: SkipKind


class TooLarge(GivenUp):
    kind = SkipKind.TOO_LARGE
