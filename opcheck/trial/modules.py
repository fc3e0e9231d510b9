"""An op that is a module: pairing its parameters and buffers with the reference's, and changing them for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, is_plain

PREFIX = "the parameter "


def parameters_of(op: Any) -> dict[str, torch.Tensor]:
    """Those that are trained, by names that no argument has."""
    named = op.named_parameters() if isinstance(op, torch.nn.Module) else ()
    return {f"the parameter {name}": tensor for name, tensor in named if tensor.requires_grad}


def stored_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that a checkpoint holds. The others are caches."""
    buffers = dict(module.named_buffers())
    stored = module.state_dict(keep_vars=True) if buffers else {}
    return {name: tensor for name, tensor in buffers.items() if name in stored and is_plain(tensor)}


def has_plain_floats(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and inexact(tensor) and tensor.itemsize > 1


def paired(own: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each of the op's tensors, the reference's name for the one that has the same values."""
    found = {}
    for name, tensor in own.items():
        if name in theirs and _are_equal(tensor, theirs[name]):
            found[name] = name
        elif len(equal := [other for other, values in theirs.items() if _are_equal(tensor, values)]) == 1:
            found |= {name: equal[0]} if sum(_are_equal(tensor, each) for each in own.values()) == 1 else {}
    return found


def paired_parameters(spec: Spec) -> dict[str, str]:
    """Of those that are trained. A reference that is no module may read the op's own."""
    own = {name.removeprefix(PREFIX): t for name, t in parameters_of(spec.op).items() if has_plain_floats(t)}
    if not isinstance(spec.reference, torch.nn.Module):
        return {PREFIX + name: name for name in own}
    return {PREFIX + name: their for name, their in paired(own, dict(spec.reference.named_parameters())).items()}


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return is_plain(other) and one.shape == other.shape and torch.equal(one, other.to(one))


def with_parameters(spec: Spec, values: Mapping[str, torch.Tensor], run: Callable[[], Any]) -> Any:
    """Run the reference while it has these values in place of its parameters, by its own names for them."""
    owner = spec.reference if isinstance(spec.reference, torch.nn.Module) else spec.op
    return torch.func.functional_call(_Holder(owner), {f"owner.{name}": t for name, t in values.items()}, (run,))


class _Holder(torch.nn.Module):
    def __init__(self, owner: Any) -> None:
        super().__init__()
        self.owner = owner

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


@contextlib.contextmanager
def buffers_restored(module: torch.nn.Module) -> Iterator[None]:
    """The block writes to copies, so that each call starts from the same state and the backward keeps its own."""
    places = [(*_place(module, name), tensor) for name, tensor in stored_buffers(module).items()]
    for owner, name, tensor in places:
        setattr(owner, name, tensor.clone())
    try:
        yield
    finally:
        for owner, name, tensor in places:
            if getattr(getattr(owner, name), "shape", None) == tensor.shape:  # one that has grown is a cache
                setattr(owner, name, tensor)


def _place(module: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    owner, _, name = path.rpartition(".")
    return module.get_submodule(owner), name


@contextlib.contextmanager
def in_mode(module: torch.nn.Module, training: bool | None) -> Iterator[None]:
    """In one of train() and eval(), if that is given."""
    modes = [(each, each.training) for each in module.modules()]
    if training is not None:
        module.train(training)
    try:
        yield
    finally:
        for each, was_training in modes:  # the outermost comes first, and sets those inside it too
            each.train(was_training)


@contextlib.contextmanager
def with_values(module: torch.nn.Module, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """In its parameters and buffers."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    before = {name: tensors[name].detach().clone() for name in values}

    def load(values: Mapping[str, torch.Tensor]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                tensors[name].copy_(value)
        with contextlib.suppress(Exception):  # its hooks may renew what it has derived from them
            module.load_state_dict(module.state_dict())

    load(values)
    try:
        yield
    finally:
        load(before)


@contextlib.contextmanager
def in_state(
    module: torch.nn.Module,
    values: Mapping[str, torch.Tensor],
    training: bool | None,
    earlier_call: Callable[[], Any] | None = None,
) -> Iterator[None]:
    """The values are loaded before the mode is set, as from a checkpoint. Or else after a call, as in a live server."""
    with contextlib.ExitStack() as state:
        if earlier_call:
            state.enter_context(in_mode(module, training))
            earlier_call()
            state.enter_context(with_values(module, values))
        else:
            state.enter_context(with_values(module, values))
            state.enter_context(in_mode(module, training))
        yield


def as_if_trained(module: torch.nn.Module, seeds: Mapping[str, int]) -> dict[str, torch.Tensor]:
    """Other values for some of its tensors. Signs and a pattern of zeros stay, unless a tensor is all zeros."""
    tensors, found = dict(module.named_parameters()) | dict(module.named_buffers()), {}
    for name, seed in seeds.items():
        old = tensors[name].detach()
        normal = torch.randn(old.shape, generator=torch.Generator().manual_seed(seed)).to(old.device) / 2
        found[name] = (old * normal.exp() if old.any() else normal).to(old.dtype)
    return found
