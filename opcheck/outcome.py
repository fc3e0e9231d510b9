"""What came of running one case: it passed, was skipped, or failed."""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opcheck.case import Dense
from opcheck.kinds import Fatal, Kind, Raises, SkipKind
from opcheck.tensors import differs

_OWN_FOLDER = f"{Path(__file__).parent}{os.sep}"
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_STDLIB_FOLDER = Path(os.__file__).parent
_FILES_THAT_NEVER_CALL_THE_OP = tuple(
    _OWN_FOLDER + name for name in (f"checks{os.sep}tolerance.py", "tensors.py", f"case{os.sep}")
)

# Torch, Triton and CUDA have no exception types for the following, so their messages are all there is to go by.
_CUDA_ADVICE = ("Search for `cuda", "CUDA kernel errors might", "For debugging consider", "Compile with `TORCH_USE")
_DEVICE_ERRORS = ("AcceleratorError", "CUDA error", "Error [CUDA]", "CUDA_ERROR", "illegal memory access", "cudaError")
_REFUSALS = ("must be", "only support", "not implemented for")
_REFUSED_WRITES = ("written-to tensor", "a leaf Variable", "modified by an inplace operation")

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


@dataclass(frozen=True)
class Raised:
    """An exception, described well enough to tell a refusal from an accident."""

    text: str
    where: str = ""
    deliberate: bool = False  # it came from a `raise` or an `assert` outside torch, or reads like a check
    by_torch: bool = False  # torch's own code raised it

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        frame = last_user_frame(error)
        stated = frame is not None and _is_raise_statement(frame, error)
        reads_like_a_refusal = any(words in str(error).lower() for words in _REFUSALS)
        return cls(
            text=_summary(error),
            where=f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" if frame else "",
            deliberate=stated or reads_like_a_refusal or isinstance(error, NotImplementedError),
            by_torch=not stated and isinstance(error, RuntimeError | IndexError | ValueError),
        )

    @property
    def is_device_error(self) -> bool:
        return any(sign in self.text for sign in _DEVICE_ERRORS)

    @property
    def is_refused_write(self) -> bool:
        """Whether torch refused a write to a tensor that is expanded, requires grad, or was saved for a backward."""
        return any(sign in self.text for sign in _REFUSED_WRITES)

    def is_like(self, other: Raised) -> bool:
        """Whether both come from the same line and say the same, apart from their numbers."""
        return self.where == other.where and re.sub(r"-?\d+", "", self.text) == re.sub(r"-?\d+", "", other.text)


def last_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost frame of a traceback that belongs to neither opcheck, torch nor Python."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_OWN_FOLDER) and not is_torch_or_python(frame.filename):
            return frame
    return None


def _is_raise_statement(frame: traceback.FrameSummary, error: BaseException) -> bool:
    if not frame.line:  # the source is gone, so the type has to decide
        return isinstance(error, AssertionError | ValueError)
    return frame.line.startswith(("raise ", "assert ", "torch._check")) or ": raise " in frame.line


def _summary(error: BaseException) -> str:
    """The type and the start of the message, cut to what fits on a screen."""
    lines = [line for line in str(error).strip().splitlines() if line and not line.startswith(_CUDA_ADVICE)]
    text = type(error).__name__
    if lines:
        text += ": " + "\n".join(lines[:8])
    text = text[:1200]
    notes = getattr(error, "__notes__", ())
    if notes and len(notes[-1]) < 80:  # a check's note, such as "in the backward pass"
        text += f" ({notes[-1]})"
    return text


def is_torch_or_python(filename: str) -> bool:
    return filename.startswith((_TORCH_FOLDER, "<frozen")) or Path(filename).parent == _STDLIB_FOLDER


def is_own_error(error: BaseException) -> bool:
    """Whether opcheck failed to build or compare tensors, as with a dtype that torch has few kernels for."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if not frame.filename.startswith(_TORCH_FOLDER)][-1]
    # `densify` runs a result's own code, so an error there is the op's.
    return last.filename.startswith(_FILES_THAT_NEVER_CALL_THE_OP) and last.name != "densify"


@dataclass(frozen=True)
class Passed:
    pass


@dataclass(frozen=True)
class Skipped:
    reason: str  # for the reader
    kind: SkipKind = SkipKind.NOT_APPLICABLE
    raised: Raised | None = None

    @property
    def outside(self) -> bool:
        return self.kind is SkipKind.OUTSIDE

    def __str__(self) -> str:
        return f"{self.reason}: {self.raised.text}" if self.raised else self.reason


@dataclass(frozen=True)
class Failed:
    kind: Kind | Raises  # a case shrinks only while this stays the same
    message: str
    evidence: Any = None  # a `Mismatch`, an `Outline`, or whatever else the check wants for its repro and advice
    raised: Raised | None = None
    causes: tuple[str, ...] = ()  # the classes of the exceptions that led a check to this failure, outermost first

    @property
    def fatal(self) -> bool:
        return isinstance(self.kind, Fatal)

    @property
    def hit_a_limit(self) -> bool:
        """Whether the op was stopped for the time or the memory that it took. A large call may simply need more."""
        return self.kind in (Fatal.HANG, Fatal.OUT_OF_MEMORY)


Outcome = Passed | Skipped | Failed
