"""The calls that are kept of each op, as copies on the CPU."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from opcheck.case import Dense, Layout, Sparse
from opcheck.case.sparse import FORMATS
from opcheck.compat import in_dispatch_mode
from opcheck.model.spec import map_arguments
from opcheck.support.tensors import is_plain, leaves, parts

KEPT, SEARCHED = 8, 4  # calls of each op
KEPT_FOR_THEIR_SIZES = 3  # of those; the other places are for calls that differ in more
LARGEST_CALL, MOST_BYTES = 2**28, 2**31  # with a module's weights; and of all the calls of a recording


@dataclass
class Copy:
    """A tensor as it was before the call."""

    data: Dense | Sparse
    device: str


@dataclass
class Call:
    op: Any
    given: dict[str, Any]  # args and kwargs, with a Copy for each tensor
    traits: set[Any]
    sizes: str  # its shapes and its numbers
    size: int  # in bytes
    degenerate: bool  # little can be inferred from an empty tensor

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def built(path: str, leaf: Any) -> Any:
            return leaf.data.build(leaf.device) if isinstance(leaf, Copy) else leaf

        given = map_arguments(built, self.given)
        return given["args"], given["kwargs"]


@dataclass
class Calls:
    """One op's calls. One is kept if it has a trait that none before it had."""

    target: Any = None  # the function or the class that the op is named after
    kept: list[Call] = field(default_factory=list)
    problem: str = "every call of it raised"
    _modules: dict[int, tuple[torch.nn.Module, torch.nn.Module]] = field(default_factory=dict)  # each with its copy

    def examples(self) -> list[Call]:
        """The few that differ most."""
        remaining = [each for each in self.kept if not each.degenerate] or self.kept[:]
        chosen: list[Call] = []
        seen: set[Any] = set()
        while remaining and len(chosen) < SEARCHED:
            best = max(range(len(remaining)), key=lambda index: len(remaining[index].traits - seen))
            chosen.append(remaining.pop(best))
            seen |= chosen[-1].traits
        return chosen

    def copy_of(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], room: int) -> Call | None:
        """None if the call is not worth keeping, or cannot be kept. `room` is in bytes."""
        if len(self.kept) >= KEPT:
            return None
        try:
            return self._copy_of(op, {"args": args, "kwargs": kwargs}, min(room, LARGEST_CALL))
        except Exception as error:  # as under vmap; the program must go on as it would have
            self.problem = f"its arguments could not be copied ({type(error).__name__})"
            return None

    def _copy_of(self, op: Any, given: dict[str, Any], room: int) -> Call | None:
        found = leaves(given)
        tensors = [leaf for leaf in found.values() if isinstance(leaf, torch.Tensor)]
        if not all(map(_is_real, tensors)) or _is_tracing(tensors):
            self.problem = "it was only traced, or called on tensors that cannot be copied"
            return None
        traits = {(path, trait) for path, leaf in found.items() for trait in _traits(leaf)} | {len(found)}
        sizes = repr([getattr(leaf, "shape", leaf) for leaf in found.values() if isinstance(leaf, _SIZED)])
        has_new_traits = not traits <= {trait for each in self.kept for trait in each.traits}
        has_new_sizes = len(self.kept) < KEPT_FOR_THEIR_SIZES and all(sizes != each.sizes for each in self.kept)
        if not (has_new_traits or has_new_sizes):
            return None
        is_a_new_module = isinstance(op, torch.nn.Module) and id(op) not in self._modules
        weights = [*op.parameters(), *op.buffers()] if is_a_new_module else []
        size = sum(part.numel() * part.itemsize for each in (*tensors, *weights) for part in parts(each))
        if size > room:
            self.problem = f"its smallest call takes {size / 2**20:,.0f} MiB, and there is room for {room / 2**20:,.0f}"
            return None
        if is_a_new_module:  # training goes on to change it
            self._modules[id(op)] = op, copy.deepcopy(op)
        op = self._modules[id(op)][1] if isinstance(op, torch.nn.Module) else op
        return Call(op, map_arguments(_copied, given), traits, sizes, size, any(not t.numel() for t in tensors))


_SIZED = torch.Tensor, int, float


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
