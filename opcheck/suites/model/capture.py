"""Two passes: the model's own step, and a pass of the reference in which each module gets what its twin got."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opcheck.suites.model.call import mapped, state_of, tensors_of
from opcheck.support.tensors import inexact, is_plain, strided
from opcheck.trial.backward import incoming_gradient
from opcheck.trial.modules import buffers_restored

Tensors = dict[str, torch.Tensor]


@dataclass(eq=False)
class Side:
    """One call of one module, with copies of its tensors as they were at the time."""

    module: torch.nn.Module
    arguments: dict[str, Any]  # args and kwargs
    outputs: Tensors = field(default_factory=dict)  # and the state in its arguments that it has changed
    overwritten: list[str] = field(default_factory=list)  # its inputs that it has written to

    @functools.cached_property
    def inputs(self) -> Tensors:
        return tensors_of(self.arguments)


@dataclass(eq=False)
class Visit:
    """One call of a module of the model under test, and what its twin made of the same."""

    name: str
    own: Side
    parent: Visit | None
    children: list[Visit] = field(default_factory=list)
    incoming: Tensors = field(default_factory=dict)  # the gradient of each output
    twin: Side | None = None
    input_pairs: dict[str, str] = field(default_factory=dict)  # the twin's path for each of its own
    output_pairs: dict[str, str] = field(default_factory=dict)
    # The largest relative difference in what its own code made, apart from its children, and where that was.
    difference: tuple[float, str] = (0.0, "")

    @property
    def is_paired(self) -> bool:
        return bool(self.twin and self.output_pairs and (self.input_pairs or not self.own.inputs))

    def descendants(self) -> Iterator[Visit]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def ancestors(self) -> Iterator[Visit]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()


class Copies:
    """A tensor that passes through many modules unchanged is copied once."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    def __call__(self, _: str, tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(tensor):
            return tensor
        source, copy = self._last.get(id(tensor), (lambda: None, tensor))
        if source() is not tensor or not are_equal(tensor, copy):
            # Its strides are kept, and so is what lies before it in a row, since a kernel may misread either.
            copy = strided(tensor.detach(), tensor.stride(), int(tensor.storage_offset()) % 1024)
            self._last[id(tensor)] = weakref.ref(tensor), copy
        return copy


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not (is_plain(one) and is_plain(other)) or (one.shape, one.dtype) != (other.shape, other.dtype):
        return one is other
    if one.device != other.device:  # a cache may move a tensor of its own on the first call
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def paired_tensors(own: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """By path, and the rest in order. A mask of booleans has no partner in one of floats."""

    def are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
        kinds = [(each.shape, inexact(each), each.dtype == torch.bool) for each in (one, other)]
        return is_plain(one) and is_plain(other) and kinds[0] == kinds[1]

    pairs = {path: path for path in own if path in theirs and are_alike(own[path], theirs[path])}
    for path in (path for path in own if path not in theirs):
        free = (other for other in theirs if other not in own and other not in pairs.values())
        if partner := next((each for each in free if are_alike(own[path], theirs[each])), None):
            pairs[path] = partner
    return pairs


@contextlib.contextmanager
def _hooked(model: torch.nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(buffers_restored(model))
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                first = module.register_forward_pre_hook(
                    functools.partial(before, name), with_kwargs=True, prepend=True
                )
                hooks.enter_context(first)
                hooks.enter_context(module.register_forward_hook(functools.partial(after, name), with_kwargs=True))
        yield


def _fresh(arguments: dict[str, Any]) -> dict[str, Any]:
    def copied(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return Copies()("", tensor).requires_grad_(tensor.requires_grad) if is_plain(tensor) else tensor

    return mapped(copied, arguments)


def _ended(side: Side, live: dict[str, Any], output: Any, copy: Copies) -> Tensors:
    """Note what a call has done. Returns its outputs themselves."""
    outputs, before = tensors_of(output, "output"), state_of(side.arguments)
    changed = {path: t for path, t in state_of(live).items() if path not in before or not are_equal(t, before[path])}
    side.outputs = {path: copy(path, tensor) for path, tensor in (outputs | changed).items()}
    side.overwritten = [path for path, t in tensors_of(live).items() if not are_equal(t, side.inputs.get(path, t))]
    return outputs


def run_the_model(model: torch.nn.Module, arguments: dict[str, Any], with_gradients: bool) -> list[Visit]:
    """The calls of its modules, in the order in which they return. The last is the model's own."""
    visits: list[Visit] = []
    running: list[tuple[Visit, dict[str, Any]]] = []
    copy = Copies()

    def before(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        live, parent = {"args": args, "kwargs": dict(kwargs)}, running[-1][0] if running else None
        running.append((visit := Visit(name, Side(module, mapped(copy, live)), parent), live))
        if parent:
            parent.children.append(visit)

    def after(name: str, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        visit, live = running.pop()
        visits.append(visit)
        for path, tensor in _ended(visit.own, live, output, copy).items():
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(note_incoming, visit, path))

    def note_incoming(visit: Visit, path: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            visit.incoming[path] = copy(path, gradient)

    given = _fresh(arguments)
    with _hooked(model, before, after), torch.set_grad_enabled(with_gradients):
        output = model(*given["args"], **given["kwargs"])
    with buffers_restored(model), contextlib.suppress(Exception):  # each module is then given gradients of our own
        _backward(model, tensors_of(given), tensors_of(output, "output"))
    return visits


def _backward(model: torch.nn.Module, inputs: Tensors, outputs: Tensors) -> None:
    """From the loss, if the model returns one. No `.grad` is touched."""
    sources = [tensor for tensor in outputs.values() if tensor.requires_grad]
    sources = [tensor for tensor in sources if tensor.dim() == 0] or sources
    seeds = [incoming_gradient(each, "contiguous") if each.dim() else torch.ones_like(each) for each in sources]
    leaves = [tensor for tensor in (*model.parameters(), *inputs.values()) if tensor.requires_grad]
    # Every module lies on the way to the first few, and the gradients of the large weights would only take memory.
    small = [tensor for index, tensor in enumerate(leaves) if index < 4 or tensor.dim() < 2]
    if sources and small:
        torch.autograd.grad(sources, small, seeds, allow_unused=True)


def follow_with_the_reference(reference: torch.nn.Module, arguments: dict[str, Any], visits: list[Visit]) -> None:
    """Each module takes its twin's inputs and gives its twin's outputs, so that no difference travels on."""
    waiting: dict[tuple[str, int], Visit] = {}
    counts: Counter[str] = Counter()
    for visit in visits:
        waiting[visit.name, counts[visit.name]] = visit
        counts[visit.name] += 1
    counts.clear()
    running: list[tuple[Visit | None, dict[str, Any]]] = []
    copy = Copies()

    def replaced(tree: Any, root: str, own: Tensors, pairs: dict[str, str], maker: Visit | None, what: str) -> Any:
        paths = {theirs: path for path, theirs in pairs.items()}

        def replacement(path: str, tensor: torch.Tensor) -> torch.Tensor:
            if path not in paths or are_equal(tensor, own[paths[path]]):
                return tensor
            if maker:
                difference = relative_difference(own[paths[path]], tensor), f"{what} {paths[path]}".strip()
                maker.difference = max(maker.difference, difference)
            return torch.empty_like(tensor).copy_(own[paths[path]])

        return mapped(replacement, tree, root, into_objects=False)

    def before(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        visit, live = waiting.get((name, counts[name])), {"args": args, "kwargs": dict(kwargs)}
        counts[name] += 1
        if visit:
            visit.input_pairs = paired_tensors(visit.own.inputs, tensors_of(live))
            maker = next((each for each, _ in reversed(running) if each and each.input_pairs), None)
            live = replaced(live, "", visit.own.inputs, visit.input_pairs, maker, f"what it passes to {name} as")
            visit.twin = Side(module, mapped(copy, live))
        running.append((visit, live))
        return live["args"], live["kwargs"]

    def after(name: str, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        visit, live = running.pop()
        if not (visit and visit.twin):
            return output
        _ended(visit.twin, live, output, copy)
        own, theirs = visit.own.outputs, visit.twin.outputs
        visit.output_pairs = paired_tensors(own, theirs)
        for path, their_path in visit.output_pairs.items():
            if not path.startswith("output") and not visit.children and not are_equal(own[path], theirs[their_path]):
                visit.difference = max(visit.difference, (relative_difference(own[path], theirs[their_path]), path))
        visit.twin.outputs = {}  # they are of no more use, and as large as a step's activations
        return replaced(output, "output", own, visit.output_pairs, visit, "") if visit.is_paired else output

    given = _fresh(arguments)
    with _hooked(reference, before, after), torch.no_grad():
        reference(*given["args"], **given["kwargs"])


def relative_difference(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Of integers, the share that differs. Masks of the lowest number or of an infinity count as the same."""
    if not inexact(got):
        return float((got != expected).float().mean())
    got, expected = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (got, expected))
    is_open = (got.real < -6e4) & (expected.real < -6e4) | (got == expected) & got.isinf() | expected.isnan()
    errors, sizes = (each.masked_fill(is_open, 0).norm() for each in (got - expected, expected))
    return float((errors / sizes).nan_to_num(torch.inf if errors.isnan() else 0, torch.inf))
