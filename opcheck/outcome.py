"""What came of running one case."""

from __future__ import annotations

import os
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from opcheck.case import Dense
from opcheck.tensors import differs

_OWN, _TORCH = f"{Path(__file__).parent}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"
_STDLIB = Path(os.__file__).parent
_NEVER_CALL_THE_OP = tuple(_OWN + name for name in (f"checks{os.sep}tolerance.py", "tensors.py", f"case{os.sep}"))
_CUDA_ADVICE = ("Search for `cuda", "CUDA kernel errors might", "For debugging consider", "Compile with `TORCH_USE")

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
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN)]
        theirs = [frame for frame in frames if not is_torch_or_python(frame.filename)]
        last = theirs[-1] if theirs else None
        line = (last.line or "") if last else ""
        stated = line.startswith(("raise ", "assert ", "torch._check")) or ": raise " in line
        stated = stated or (last is not None and not line and isinstance(error, AssertionError | ValueError))
        message = str(error).strip()
        reads_so = any(words in message.lower() for words in ("must be", "only support", "not implemented for"))
        lines = [line for line in message.splitlines() if line and not line.startswith(_CUDA_ADVICE)][:8]
        text = "\n".join([f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__, *lines[1:]])
        return cls(
            text[:1200] + "".join(f" ({note})" for note in getattr(error, "__notes__", ())[-1:] if len(note) < 80),
            f"{Path(last.filename).name}:{last.lineno} in {last.name}" if last else "",
            stated or reads_so or isinstance(error, NotImplementedError),
            not stated and isinstance(error, RuntimeError | IndexError | ValueError),
        )


def is_torch_or_python(filename: str) -> bool:
    return filename.startswith((_TORCH, "<frozen")) or Path(filename).parent == _STDLIB


def is_own_error(error: BaseException) -> bool:
    """Whether opcheck failed to build or compare tensors, as with a dtype that torch has few kernels for."""
    last = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_TORCH)][-1]
    return last.filename.startswith(_NEVER_CALL_THE_OP) and last.name != "densify"  # that one runs a result's own code


@dataclass(frozen=True)
class Passed:
    pass


@dataclass(frozen=True)
class Skipped:
    reason: str
    outside: bool = False  # the input is outside the op's domain, so no other check applies either
    raised: Raised | None = None


@dataclass(frozen=True)
class Failed:
    kind: str  # a case shrinks only while this stays the same
    message: str
    evidence: Mismatch | Outline | None = None
    raised: Raised | None = None

    @property
    def fatal(self) -> bool:
        """Whether the process that ran the op is gone, or can no longer be trusted."""
        return self.kind in ("crash", "hang", "device error")


Outcome = Passed | Skipped | Failed
