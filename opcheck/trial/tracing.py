"""Following a call through the op's own Python, up to the launches of its kernels."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any

from opcheck.compat import never_compiled
from opcheck.compat.triton.launches import around_triton_launches
from opcheck.model.coverage import Launch, Line, Paths

# Hypothesis is among them for its garbage collection callback, which runs in the middle of any call.
_TOOLS = {"opcheck", "hypothesis", "torch", "triton", "numpy", "sympy", "einops", *sys.stdlib_module_names}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
LARGEST_CONSTANT = 2**17  # a larger one is a mask, or a limit that `scale` reaches


class Trace:
    """What the op does inside `recording()`. In a dry run no Triton kernel is launched, and so none is built."""

    def __init__(self, is_dry: bool = False) -> None:
        self.is_dry = is_dry
        self.skipped: list[Callable[..., Any]] = []  # the launches of a dry run
        self.instructions: dict[CodeType, set[int]] = {}  # a line may hold a branch, so lines would not do
        self.launches: set[Launch] = set()
        self.constants: set[int] = set()  # the whole numbers that this code names
        self.pairs: set[tuple[int, int]] = set()  # of those, as in `(experts, k) == (128, 8)`
        self._launchers: set[CodeType] = set()
        self._is_importing = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        never_compiled(Trace._enter, _note_the_instruction, Trace._leave_import)
        # Python 3.12 sends no events for instructions unless some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        with around_triton_launches(self._launch), _tracer(self._enter):
            yield

    @property
    def branches(self) -> set[Hashable]:
        by_code = (itertools.product([hash(code)], offsets) for code, offsets in self.instructions.items())
        return set(itertools.chain(*by_code))

    @property
    def signature(self) -> frozenset[Hashable]:
        """Equal for two calls that take the same path."""
        return frozenset(self.branches | self.launches)

    @property
    def has_choices(self) -> bool:
        """Whether another call might take another path."""
        return bool(self.launches) or any(map(_has_a_jump, self.instructions))

    def paths(self) -> Paths:
        """The lines of an installed library count only where they lead to a launch."""
        found = Paths(variants_seen=set(self.launches), variants_run=set() if self.is_dry else set(self.launches))
        for code, offsets in self.instructions.items():
            if code in self._launchers or not code.co_filename.startswith(_INSTALLED):
                lines = _lines_of(code)
                found.lines_seen.update(lines.values())
                found.lines_run.update(lines[offset] for offset in offsets if offset in lines and not self.is_dry)
        return found

    def _enter(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._is_importing:
            return None
        if frame.f_code.co_name == "<module>":
            self._is_importing, frame.f_trace_lines = True, False
            return self._leave_import
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _TOOLS:
            return None
        if frame.f_code not in self.instructions:
            self.instructions[frame.f_code] = set()
            named = [*_named_in(frame)]
            pairs = [each for each in named if type(each) is tuple and len(each) == 2 == len([*_whole_numbers(each)])]
            self.pairs.update(pairs)
            self.constants.update(_whole_numbers(itertools.chain(named, *pairs)))
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return functools.partial(_note_the_instruction, self.instructions[frame.f_code])  # code is slow to hash

    def _leave_import(self, frame: FrameType, event: str, _: Any) -> None:
        self._is_importing = event != "return"

    def _launch(self, kernel: str, constants: dict[str, Any], launch: Callable[[], Any]) -> Any:
        shown = (f"{name}={value}" for name, value in constants.items() if not callable(value))
        self.launches.add(Launch(kernel, ", ".join(shown)))
        self.constants.update(_whole_numbers(constants.values()))
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            self._launchers.add(frame.f_code)
        if self.is_dry:
            return self.skipped.append(launch)
        with _tracer(None):  # the interpreter runs a kernel as Python
            return launch()


def _note_the_instruction(offsets: set[int], frame: FrameType, event: str, _: Any) -> None:
    offsets.add(frame.f_lasti)


@contextlib.contextmanager
def _tracer(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def on_each_call(enter: Callable[[FrameType], None]) -> Iterator[None]:
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, _: enter(frame) if event == "call" else None)
    try:
        yield
    finally:
        sys.setprofile(profiler)


def untraced() -> contextlib.AbstractContextManager[None]:
    """A debugger's or a coverage tool's tracer stays."""
    is_ours = isinstance(getattr(sys.gettrace(), "__self__", None), Trace)
    return _tracer(None) if is_ours else contextlib.nullcontext()


def _named_in(frame: FrameType) -> Iterator[Any]:
    """The constants and the globals of the code, and what those hold."""
    code = frame.f_code
    values: list[Any] = [*code.co_consts, *map(frame.f_globals.get, code.co_names)]
    for value in values:
        yield value
        yield from value if type(value) in (tuple, list, set, frozenset, dict) else ()


def _whole_numbers(values: Any) -> Iterator[int]:
    return (value for value in values if type(value) is int and 1 < value <= LARGEST_CONSTANT)


@functools.lru_cache(maxsize=1024)
def _has_a_jump(code: CodeType) -> bool:
    return any(step.opcode in dis.hasjrel for step in dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _lines_of(code: CodeType) -> dict[int, Line]:
    """By the offset of each instruction. Lines that only refuse a call are left out, and so is the heading."""
    steps = [step for step in dis.get_instructions(code) if step.positions and step.positions.lineno]
    spans = [step.positions for step in steps if step.opname == "RAISE_VARARGS" and step.positions]
    left_out = {number for span in spans for number in range(span.lineno or 0, (span.end_lineno or 0) + 1)}
    left_out |= {code.co_firstlineno} if not code.co_name.startswith("<") else set()
    file, function = os.path.basename(code.co_filename), code.co_qualname.rpartition("<locals>.")[2]
    numbers = {step.offset: step.positions.lineno or 0 for step in steps if step.positions}
    return {offset: Line(file, function, number) for offset, number in numbers.items() if number not in left_out}
