"""An exception of the op as data, described well enough to tell a refusal from an accident."""

from __future__ import annotations

import dis
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from opcheck.compat import OpOverload, OpOverloadPacket, is_custom, overloads

_OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_STDLIB_FOLDER = Path(os.__file__).parent
_FILES_THAT_NEVER_CALL_THE_OP = tuple(_OWN_FOLDER + name for name in ("compare/", "support/tensors.py", "case/"))
# A `raise` in one of these is the tool's complaint, and no statement of the op's author.
_TOOLS = ("torch", "triton", "numpy", "opcheck")
_CHECKING_FUNCTIONS = ("_check_with", "_assert")  # behind torch._check and torch._assert

# Torch, Triton and CUDA have no exception types for the following, so their messages are all there is to go by.
_CUDA_ADVICE = ("Search for `cuda", "CUDA kernel errors might", "For debugging consider", "Compile with `TORCH_USE")
_DEVICE_ERRORS = ("AcceleratorError", "CUDA error", "Error [CUDA]", "CUDA_ERROR", "illegal memory access", "cudaError")
_FAILED_LAUNCHES = ("_STATUS_EXECUTION_FAILED", "graph.execute(", "graph->execute(")  # inside cuBLAS or cuDNN
_NO_MEMORY = ("can't allocate memory", "out of memory", "bad_alloc", "_STATUS_ALLOC_FAILED")
_REFUSALS = ("must be", "only support", "not implemented for", "not supported", "divisible by", "not_supported")
# Triton's rules for the shape of a tile. A kernel that does not pad to them is not written for that size.
_TILE_RULES = ("must be a power of 2", "Input shapes should have", "exceeds triton maximum")
_REFUSED_WRITES = ("written-to tensor", "a leaf Variable", "modified by an inplace operation")


@dataclass(frozen=True)
class Raised:
    text: str
    where: str = ""
    deliberate: bool = False  # the op's own `raise`, `assert` or TORCH_CHECK
    by_torch: bool = False  # torch's own code raised it
    ordinary: bool = True  # an `Exception`, unlike SystemExit
    in_backward: bool = False
    out_of_memory: bool = False
    unbuildable: bool = False  # Triton cannot build the kernel for these sizes

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        frame = last_user_frame(error)
        stated = _is_stated(error)
        out_of_memory = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _NO_MEMORY)
        return cls(
            text=_summary(error),
            where=f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" if frame else "",
            deliberate=stated or _is_checked_natively(error) or any(map(_says_unsupported, exception_chain(error))),
            by_torch=not (stated and frame) and isinstance(error, RuntimeError | IndexError | ValueError),
            ordinary=isinstance(error, Exception),
            in_backward=getattr(error, "in_backward", False),
            unbuildable=any(map(_breaks_a_tile_rule, exception_chain(error))),
            out_of_memory=out_of_memory or isinstance(error, MemoryError),
        )

    @property
    def is_device_error(self) -> bool:
        # cuBLAS, cuSPARSE and their like decline a call with this status before they launch anything.
        is_harmless = self.out_of_memory or "_STATUS_NOT_SUPPORTED" in self.text
        return not is_harmless and any(sign in self.text for sign in _DEVICE_ERRORS + _FAILED_LAUNCHES)

    @property
    def is_clean(self) -> bool:
        return self.ordinary and not self.is_device_error

    @property
    def is_refused_write(self) -> bool:
        """Whether torch refused a write to a tensor that is expanded, requires grad, or was saved for a backward."""
        return any(sign in self.text for sign in _REFUSED_WRITES)

    def is_like(self, other: Raised) -> bool:
        """Whether both come from the same line and say the same, apart from their numbers."""
        return self.where == other.where and re.sub(r"-?\d+", "", self.text) == re.sub(r"-?\d+", "", other.text)


def exception_chain(error: BaseException | None) -> list[BaseException]:
    """An exception and those that led to it, the outermost first."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _is_stated(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert` of the op, or of a function of torch.nn that it calls."""
    *_, entry = None, *_entries(error)
    if entry is None:
        return False
    code, module = entry.tb_frame.f_code, str(entry.tb_frame.f_globals.get("__name__"))
    if dis.opname[code.co_code[entry.tb_lasti]] != "RAISE_VARARGS" or Path(code.co_filename).parent == _STDLIB_FOLDER:
        return False
    if module == "torch":
        return code.co_name in _CHECKING_FUNCTIONS
    return module.startswith("torch.nn.") or module.partition(".")[0] not in _TOOLS


def _is_checked_natively(error: BaseException) -> bool:
    """Whether it comes out of compiled code that is the op's own. TORCH_CHECK is how such code refuses."""
    *_, entry = None, *_entries(error)
    if entry is None or not isinstance(error, RuntimeError | ValueError | TypeError | IndexError):
        return False
    if dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS" or "INTERNAL ASSERT" in str(error):
        return False
    if last_user_frame(error) is None:  # the op is itself compiled code, or one of torch's functions
        return True
    op = entry.tb_frame.f_locals.get("self")
    if isinstance(op, OpOverload | OpOverloadPacket):
        return any(map(is_custom, overloads(op)))
    callee = _callee(entry)
    package = str(getattr(callee, "__module__", None) or "builtins").partition(".")[0]
    return inspect.isbuiltin(callee) and package not in (*_TOOLS, "builtins", "math")


def _callee(entry: TracebackType) -> Any:
    """The function that a frame was calling, if it was called by a dotted name. An extension leaves no other trace."""
    frame = entry.tb_frame
    line, _, column, _ = list(frame.f_code.co_positions())[entry.tb_lasti // 2]
    text = linecache.getline(frame.f_code.co_filename, line or 0).encode()[column:].decode(errors="replace")
    if not (call := re.match(r"([\w.]+)\(", text)):
        return None
    first, *attributes = call[1].split(".")
    found = {**frame.f_globals, **frame.f_locals}.get(first)
    for attribute in attributes:
        found = inspect.getattr_static(found, attribute, None)
    return found


def _says_unsupported(error: BaseException) -> bool:
    """A compiler wraps the refusal of the code that it was given, so this is asked of each cause."""
    if isinstance(error, NotImplementedError) or type(error).__name__ == "CompileTimeAssertionFailure":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error)[:400].lower() for words in _REFUSALS)


def _is_tritons(error: BaseException) -> bool:
    return type(error).__module__.startswith("triton.")


def _breaks_a_tile_rule(error: BaseException) -> bool:
    if not _is_tritons(error):
        return False
    return type(error).__name__ == "OutOfResources" or any(rule in _summary(error) for rule in _TILE_RULES)


def last_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost frame of a traceback that belongs to neither opcheck, torch, Triton nor Python."""
    triton = getattr(sys.modules.get("triton"), "__path__", ())
    tools = (_OWN_FOLDER, *(folder + os.sep for folder in triton))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_a_tools = frame.filename.startswith(tools) or is_torch_or_python(frame.filename)
        if not is_a_tools:
            return frame
    return None


def lines_of(error: BaseException) -> list[str]:
    """Of its message, without the advice that torch adds to every CUDA error."""
    return [line for line in str(error).strip().splitlines() if line and not line.startswith(_CUDA_ADVICE)]


def _summary(error: BaseException) -> str:
    """The type and the start of the message, cut to what fits on a screen."""
    lines = lines_of(error)
    if _is_tritons(error) and hasattr(error, "error_message"):  # it quotes the kernel before it says what is wrong
        cause = exception_chain(error)[-1]
        lines = str(getattr(cause, "error_message", None) or cause).strip().splitlines()[-2:]
    text = type(error).__name__
    if lines:
        text += ": " + "\n".join(lines[:8])
    elif (frame := last_user_frame(error)) and frame.line:  # a bare `assert` says it all in its condition
        text += f": {frame.line}"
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
