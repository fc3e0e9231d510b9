"""Whether two models can be held against each other, and which of their modules are not the same code."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from opcheck.errors import UsageError
from opcheck.support.tensors import is_plain
from opcheck.support.text import counted

_STACKS = torch.nn.ModuleList, torch.nn.Sequential


def unwrapped(model: Any, role: str) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"the {role} must be a torch.nn.Module, not a {type(model).__name__}")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise UsageError(f"the {role} has parameters on the meta device; it needs real values")
    if isinstance(inner := getattr(model, "_orig_mod", None), torch.nn.Module):
        raise UsageError(f"the {role} is compiled already; pass the {type(inner).__name__} itself, with compile=True")
    return model


def require_pairable(model: torch.nn.Module, reference: torch.nn.Module) -> None:
    twins = dict(reference.named_modules())
    for name, module in model.named_modules():
        twin = twins.get(name)
        if isinstance(module, torch.nn.ModuleList) and isinstance(twin, _STACKS) and len(module) != len(twin):
            counts = f"{len(module)} entries in the model and {len(twin)} in the reference"
            raise UsageError(f"the models cannot be paired: {name} has {counts}")
        if twin is not None and twin.training != module.training and type(twin) is type(module) and not name:
            modes = [("eval", "training")[each.training] for each in (module, twin)]
            raise UsageError(f"the model is in {modes[0]} mode, and the reference in {modes[1]} mode")
    own, theirs = (_weights(each) for each in (model, reference))
    shared = [name for name in own if name in theirs and own[name].shape == theirs[name].shape]
    if differing := [name for name in shared if not _are_the_same(own[name], theirs[name])]:
        others = f" and in {counted(len(differing) - 1, 'other tensor')}" * (len(differing) > 1)
        raise UsageError(f"the weights differ in {differing[0]}{others}; load one state_dict into both models")
    if own and theirs and not shared and not torch.equal(_some_values(own), _some_values(theirs)):
        names = f"{next(iter(own))} in the model, and {next(iter(theirs))} in the reference"
        raise UsageError(f"the models cannot be paired: no weight has the same name and shape in both, such as {names}")


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    stored = model.state_dict(keep_vars=True).items()
    return {name: t.detach() for name, t in stored if torch.is_tensor(t) and is_plain(t) and t.is_floating_point()}


def _are_the_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A reference may keep its weights wider. A quantised one says nothing without its scale."""
    narrow, wide = sorted((one, other), key=lambda each: each.itemsize)
    return narrow.itemsize == 1 or torch.equal(narrow.nan_to_num(), wide.to(narrow).nan_to_num())


def _some_values(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """They stay the same when weights are renamed, joined or transposed."""
    ends = torch.stack([torch.stack(each.float().aminmax()).cpu() for each in weights.values() if each.numel()])
    return torch.stack([ends.min(), ends.max()])


def code_of(module: torch.nn.Module) -> Hashable:
    """Its class, and the functions that have been patched into it. One fault in this code is one finding."""
    functions = {name: value for name, value in vars(module).items() if callable(value) and name[0] != "_"}
    return type(module), *((name, _identity(value)) for name, value in sorted(functions.items()))


def _identity(function: Any) -> Hashable:
    function = getattr(function, "__func__", getattr(function, "func", function))
    return function.__code__ if hasattr(function, "__code__") else id(type(function))


def settings_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its flags, rates and words. Integers are left out, since each layer has its own index."""
    return {name: value for name, value in vars(module).items() if type(value) in (bool, float, str) and name[0] != "_"}


def is_replaced(module: torch.nn.Module, twin: torch.nn.Module) -> bool:
    differs = code_of(module) != code_of(twin) or settings_of(module) != settings_of(twin)
    return differs or bool(_other_integers(module, twin))


def _other_integers(module: torch.nn.Module, twin: torch.nn.Module) -> dict[str, Any]:
    """Where the twin has another value under the same name, as of a window's length."""
    shared = ((name, value, vars(twin)[name]) for name, value in vars(module).items() if name in vars(twin))
    return {
        name: ours
        for name, ours, theirs in shared
        if name[0] != "_" and {type(ours), type(theirs)} <= {int, type(None)} and ours != theirs
    }


def variant_of(module: torch.nn.Module, twin: torch.nn.Module) -> Hashable:
    """Each is searched on its own. A rate that the twin shares makes none, since it may differ from layer to layer."""
    theirs = settings_of(twin)
    own = {name: v for name, v in settings_of(module).items() if type(v) is not float or theirs.get(name) != v}
    return code_of(module), tuple(sorted((own | _other_integers(module, twin)).items()))


def kind_of(module: torch.nn.Module) -> Hashable:
    """Modules of one kind do the same on inputs that are alike."""
    shapes = tuple(tensor.shape for tensor in module.parameters())
    return code_of(module), tuple(sorted(settings_of(module).items())), shapes
