"""Noting the calls of a namespace's ops without changing what the tests do.

It wraps the call operators of `torch.ops`. A dispatch mode would miss composite ops, which are taken apart before it
sees them, would miss other threads, and would change what torch.compile does.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from opcheck.case import FORMATS, Dense, Layout, Sparse
from opcheck.compat import OpOverload, OpOverloadPacket, hide_from_dynamo, in_dispatch_mode, op_name, overload_called
from opcheck.model.spec import map_arguments
from opcheck.support.tensors import is_plain, leaves

KEPT, SEARCHED = 8, 3  # calls of each op
LARGE = 2**24  # elements, past which only an op's first call is worth the memory


@dataclass
class Copy:
    """A tensor as it was before the call, held on the CPU."""

    data: Dense | Sparse
    device: str


@dataclass
class Example:
    op: Any
    given: dict[str, Any]  # args and kwargs, with a Copy for each tensor
    traits: set[Any]
    degenerate: bool  # little can be inferred from an empty tensor

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def built(path: str, leaf: Any) -> Any:
            return leaf.data.build(leaf.device) if isinstance(leaf, Copy) else leaf

        given = map_arguments(built, self.given)
        return given["args"], given["kwargs"]


@dataclass
class Calls:
    """One op's calls. One is kept if it has a trait that none before it had."""

    kept: list[Example] = field(default_factory=list)
    traits: set[Any] = field(default_factory=set)
    problem: str = "every call of it raised"

    def examples(self) -> list[Example]:
        """The few that differ most."""
        remaining = [each for each in self.kept if not each.degenerate] or self.kept[:]
        chosen: list[Example] = []
        seen: set[Any] = set()
        while remaining and len(chosen) < SEARCHED:
            best = max(range(len(remaining)), key=lambda index: len(remaining[index].traits - seen))
            chosen.append(remaining.pop(best))
            seen |= chosen[-1].traits
        return chosen


class Recorder:
    def __init__(self, namespaces: Collection[str]) -> None:
        self.prefixes = tuple(f"{namespace}::" for namespace in namespaces)
        self.calls: dict[str, Calls] = {}  # by the op's name, with the overload's where it has one
        self._process = os.getpid()  # a fork may be one of opcheck's workers, where a copy would look like a leak

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with (
            mock.patch.object(OpOverload, "__call__", self._noting(OpOverload.__call__)),
            mock.patch.object(OpOverloadPacket, "__call__", self._noting(OpOverloadPacket.__call__)),
        ):
            yield

    def _noting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        copy = torch.compiler.disable(self._copy)

        def noting(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            noted = op_name(op).startswith(self.prefixes) and os.getpid() == self._process
            example = copy(op, args, kwargs) if noted else None
            result = call(op, *args, **kwargs)
            if example:  # only now, since a call that raises is no example
                calls = self.calls[op_name(example.op)]
                calls.kept.append(example)
                calls.traits |= example.traits
            return result

        hide_from_dynamo(noting)
        hide_from_dynamo(op_name)
        return noting

    def _copy(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example | None:
        if (op := overload_called(op, args, kwargs)) is None:  # which the call itself is about to say
            return None
        calls = self.calls.setdefault(op_name(op), Calls())
        given = {"args": args, "kwargs": kwargs}
        found = leaves(given)
        tensors = [leaf for leaf in found.values() if isinstance(leaf, torch.Tensor)]
        if len(calls.kept) >= KEPT:
            return None
        try:
            if not all(map(_is_real, tensors)) or _is_tracing(tensors):
                calls.problem = "it was only traced, or called on tensors that cannot be copied"
                return None
            traits = {(path, trait) for path, leaf in found.items() for trait in _traits(leaf)} | {len(found)}
            if traits <= calls.traits or (calls.kept and any(tensor.numel() > LARGE for tensor in tensors)):
                return None
            return Example(op, map_arguments(_copied, given), traits, any(not t.numel() for t in tensors))
        except Exception as error:  # as under vmap; the test must go on as it would have
            calls.problem = f"its arguments could not be copied ({type(error).__name__})"
            return None


def _is_real(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return ordinary and (is_plain(tensor) or tensor.layout in FORMATS.values())


def _is_tracing(tensors: list[torch.Tensor]) -> bool:
    """Whether a copy would become part of a graph."""
    capturing = any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()
    return capturing or torch.jit.is_tracing() or in_dispatch_mode()


def _traits(leaf: Any) -> list[Any]:
    """What a search around another call might not reach. It varies sizes and numbers well enough by itself."""
    if not isinstance(leaf, torch.Tensor):
        return [repr(leaf) if isinstance(leaf, bool | str | torch.dtype | None) else type(leaf)]
    layout = Layout.of(leaf).names(leaf.dim()) if is_plain(leaf) else ()
    return [leaf.dtype, leaf.device.type, leaf.layout, *layout, tuple(min(size, 2) for size in leaf.shape)]


def _copied(path: str, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return Copy(Dense.of(leaf) if is_plain(leaf) else Sparse.of(leaf), str(leaf.device))
