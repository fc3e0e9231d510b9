"""Noting calls without changing what the program does.

Python's profiler sees a function however it was imported, and leaves the package as it is. The ops of the dispatcher
are noted at the call operators of `torch.ops`: a dispatch mode would miss composite ops, which are taken apart before
it sees them, would miss other threads, and would change what torch.compile does.
"""

from __future__ import annotations

import contextlib
import dis
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch

from opcheck.compat import OpOverload, OpOverloadPacket, hide_from_dynamo, never_compiled, op_name, overload_called
from opcheck.suites.record.calls import MOST_BYTES, Call, Calls
from opcheck.suites.record.targets import Targets, is_transparent, name_of
from opcheck.support.tensors import tensors_in

_RETURNS = {dis.opmap[name] for name in ("RETURN_VALUE", "RETURN_CONST") if name in dis.opmap}


class _Thread(threading.local):
    outermost: FrameType | None = None  # the call into the package that is running
    pending: tuple[Calls, Call] | None = None  # its copy, which is kept once it has returned


class Recorder:
    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self.calls: dict[str, Calls] = {}  # by the op's name, with the overload's where it has one
        self.entered: set[CodeType] = set()  # the functions that have run at all, also inside others
        self._thread = _Thread()
        self._process = os.getpid()  # a fork may be one of opcheck's workers, where a copy would look like a leak
        self._enter_uncompiled = torch.compiler.disable(self._enter)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        never_compiled(Recorder._observe, Recorder._leave, Targets.holds_module.__wrapped__)
        before = sys.getprofile(), threading.getprofile()
        with (
            mock.patch.object(OpOverload, "__call__", self._noting(OpOverload.__call__)),
            mock.patch.object(OpOverloadPacket, "__call__", self._noting(OpOverloadPacket.__call__)),
            torch.autograd.set_multithreading_enabled(False),  # a GPU's autograd thread takes no profiler
        ):
            if self.targets.packages or self.targets.objects:
                sys.setprofile(self._observe)
                threading.setprofile(self._observe)
            try:
                yield
            finally:
                sys.setprofile(before[0])
                threading.setprofile(before[1])

    @property
    def _room(self) -> int:
        return MOST_BYTES - sum(call.size for calls in self.calls.values() for call in calls.kept)

    # Python functions.

    def _observe(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            name = frame.f_globals.get("__name__")
            if frame.f_code in self.targets.objects or (type(name) is str and self.targets.holds_module(name)):
                self.entered.add(frame.f_code)
                if self._thread.outermost is None:
                    self._enter_uncompiled(frame)
        elif event == "return" and frame is self._thread.outermost:
            self._leave(frame, result)

    def _enter(self, frame: FrameType) -> None:
        entry = None
        with contextlib.suppress(Exception):  # the program must go on as it would have
            entry = self.targets.entry(frame) if os.getpid() == self._process else None
        if entry is None and is_transparent(frame.f_code):
            return
        self._thread.outermost, self._thread.pending = frame, None
        if entry and tensors_in((entry.args, entry.kwargs)):
            calls = self.calls.setdefault(name_of(entry.target), Calls(entry.target))
            if call := calls.copy_of(entry.op, entry.args, entry.kwargs, self._room):
                self._thread.pending = calls, call

    def _leave(self, frame: FrameType, result: Any) -> None:
        """A call that raises is no example."""
        pending, self._thread.outermost = self._thread.pending, None
        if pending and frame.f_code.co_code[frame.f_lasti] in _RETURNS:
            pending[0].kept.append(pending[1])

    # Ops of the dispatcher.

    def _noting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        copy = torch.compiler.disable(self._copy)
        prefixes = (
            *(f"{name}::" for name in self.targets.names),
            *(name.partition(".")[0] for name in self.targets.ops),
        )

        def noting(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            noted = op_name(op).startswith(prefixes) and os.getpid() == self._process
            example = copy(op, args, kwargs) if noted else None
            result = call(op, *args, **kwargs)
            if example:  # only now, since a call that raises is no example
                self.calls[op_name(example.op)].kept.append(example)
            return result

        hide_from_dynamo(noting)
        hide_from_dynamo(op_name)
        return noting

    def _copy(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        op = overload_called(op, args, kwargs)  # if there is none, the call itself is about to say so
        if op is None or not self.targets.holds_op(op_name(op)):
            return None
        return self.calls.setdefault(op_name(op), Calls(op)).copy_of(op, args, kwargs, self._room)
