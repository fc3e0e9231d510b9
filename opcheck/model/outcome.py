"""What came of running one case: it passed, was skipped, or failed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.case import Case, Dense
from opcheck.model.endings import Advice
from opcheck.model.kinds import Fatal, Kind, Raises, SkipKind
from opcheck.model.raised import Origin, Raised
from opcheck.model.spec import Tolerance
from opcheck.support.tensors import differs, inexact, widen

Outline = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype that each result should have


@dataclass(frozen=True)
class Mismatch:
    """A result that is further from `expected` than `bound`. An infinite bound marks an undecided element."""

    name: str
    got: Dense
    expected: Dense
    bound: Dense

    def wrong(self) -> torch.Tensor:
        return differs(self.got.tensor(), self.expected.tensor(), self.bound.tensor())

    @property
    def excess(self) -> float:
        """How many times its bound the worst element is off."""
        wrong = self.wrong()
        errors = (widen(self.got.tensor()) != widen(self.expected.tensor())).double()
        if inexact(self.got.dtype):
            errors = (widen(self.got.tensor()) - widen(self.expected.tensor())).abs()
        return float((errors / self.bound.tensor())[wrong].nan_to_num(math.inf).max()) if wrong.any() else 0.0

    @property
    def is_finite(self) -> bool:
        return bool((widen(self.got.tensor()).isfinite() | ~self.wrong()).all())

    @property
    def misplaces_a_mask(self) -> bool:
        """Whether all that is wrong and not finite is -inf, which the right result has elsewhere."""
        got, expected = widen(self.got.tensor()).real[self.wrong()], widen(self.expected.tensor()).real
        return bool((got.isfinite() | got.isneginf()).all() and expected.isneginf().any())

    @property
    def relative_error(self) -> float:
        got, expected = widen(self.got.tensor()), widen(self.expected.tensor())
        return float((got - expected).norm() / expected.norm()) if inexact(got) else math.inf


@dataclass(frozen=True)
class Drift(Mismatch):
    """A result in which no one element is wrong, but the weighted sum of all errors, `size`, is past `limit`."""

    weights: Dense
    size: float
    limit: float

    @property
    def excess(self) -> float:
        return abs(self.size) / self.limit


@dataclass(frozen=True)
class Imprecise(Mismatch):
    """A result that would be right with this tolerance."""

    tolerance: Tolerance


@dataclass(frozen=True)
class Passed:
    notes: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()  # each in a few words, such as a result that cannot be compared
    limits: tuple[str, ...] = ()  # what the op does not do, such as giving an input a gradient
    sharpness: tuple[tuple[str, float], ...] = ()  # for a dtype, the smallest relative error that would have failed
    leads: tuple[Case | Skipped, ...] = ()  # further cases that this one has shown to be worth running, or why not


@dataclass(frozen=True)
class Skipped:
    reason: str  # for the reader
    kind: SkipKind = SkipKind.NOT_APPLICABLE
    raised: Raised | None = None

    @property
    def outside(self) -> bool:
        return self.kind is SkipKind.OUTSIDE

    @property
    def turned_away(self) -> bool:
        """Whether the call is valid, and yet the op did not run. A call nearby may do."""
        return self.kind in (SkipKind.REFUSED, SkipKind.NOT_BUILT)

    def __str__(self) -> str:
        return f"{self.reason}: {self.raised.text}" if self.raised else self.reason


@dataclass(frozen=True)
class Failed:
    kind: Kind | Raises  # a case shrinks only while this stays the same
    message: str
    evidence: Any = None  # a `Mismatch`, an `Outline`, or whatever else the check wants for its repro and advice
    raised: Raised | None = None
    causes: tuple[str, ...] = ()  # the classes of the exceptions that led a check to this failure, outermost first
    advice: Advice | None = None
    context: Any = None  # as in `Fault`
    call: Mapping[str, str] | None = None  # each argument in words, where the check has made another call of the case's

    @property
    def fatal(self) -> bool:
        return isinstance(self.kind, Fatal)

    @property
    def place(self) -> str:
        """Where the op raised, if that is where it went wrong. A kernel's error surfaces wherever the host waits."""
        return self.raised.place if self.raised and (not self.fatal or self.raised.origin is Origin.LAUNCH) else ""

    @property
    def ends_the_worker(self) -> bool:
        return self.fatal and not self.place

    @property
    def gives_nan(self) -> bool:
        """Whether a wrong element is NaN or an infinity, which mostly has another cause than a wrong number has."""
        mismatch = self.evidence
        return isinstance(mismatch, Mismatch) and not (mismatch.is_finite or mismatch.misplaces_a_mask)

    @property
    def harm(self) -> int:
        """The greatest is 0: nothing tells the caller of a wrong result, while an exception stops the program."""
        return 1 if self.fatal else 0 if isinstance(self.kind, Kind) and self.kind.is_silent else 2

    @property
    def was_stopped(self) -> bool:
        """Whether the op was stopped for the time or the memory that it took. A large call may simply need more."""
        return self.kind in (Fatal.HANG, Fatal.OUT_OF_MEMORY)


Outcome = Passed | Skipped | Failed
