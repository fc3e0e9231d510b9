"""One call of a module as a function of tensors. Repro scripts embed this, so it uses torch alone."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

Visit = Callable[[str, Any], Any]


@dataclasses.dataclass(frozen=True)
class Input:
    """Stands in a module's arguments for one of the tensors that a call is given."""

    name: str
    given: torch.dtype  # as the model under test has it
    wanted: torch.dtype  # as this module takes it


def mapped(visit: Visit, tree: Any, path: str = "", into_objects: bool = True) -> Any:
    """A copy with `visit(path, leaf)` for each tensor or `Input`. Objects that cannot hold one are shared."""
    if isinstance(tree, torch.Tensor | Input):
        return visit(path, tree)
    if isinstance(tree, tuple | list):
        items = [mapped(visit, item, f"{path}[{index}]", into_objects) for index, item in enumerate(tree)]
        if all(new is old for new, old in zip(items, tree)) and isinstance(tree, tuple):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        changed = copy.copy(tree)
        for key, item in tree.items():
            changed[key] = mapped(visit, item, f"{path}.{key}" if path else str(key), into_objects)
        return changed
    is_code = callable(tree) or isinstance(tree, type(torch))
    if is_code or not hasattr(tree, "__dict__") or not (into_objects or dataclasses.is_dataclass(tree)):
        return tree
    if path.count(".") > 6:  # this ends any cycle
        return tree
    # A cache that is still empty must be copied too, or each replay would see what the calls before it stored.
    has_room = any(held is None or isinstance(held, list | dict) for held in vars(tree).values())
    if not has_room and not tensors_of(vars(tree), path, into_objects):
        return tree
    changed = copy.copy(tree)
    vars(changed).update(mapped(visit, vars(tree), path or "self", into_objects))
    return changed


def tensors_of(tree: Any, path: str = "", into_objects: bool = False) -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.setdefault, tree, path, into_objects)
    return found


def state_of(arguments: Any) -> dict[str, torch.Tensor]:
    """The tensors inside objects, such as a KV cache. A call may change or replace them."""
    outside = tensors_of(arguments)
    return {path: each for path, each in tensors_of(arguments, into_objects=True).items() if path not in outside}


class ModuleCall(torch.nn.Module):
    """A module with the arguments of one call. Two of them take the same tensors, whatever else their modules need."""

    def __init__(
        self,
        module: torch.nn.Module,
        arguments: Mapping[str, Any],
        results: Mapping[str, str],
        kept: torch.Tensor | None = None,
        incoming: Mapping[str, torch.Tensor] | None = None,
        backend: Any = None,
    ) -> None:
        """`arguments` has the args and the kwargs. `results` has the module's own path for each result to return.

        Rows outside `kept` are padding, and become zeros. `incoming` are the gradients that the results are to get.
        """
        super().__init__()
        self.module, self.training = module, module.training
        self.plan = arguments, results, kept, incoming or {}, backend

    def forward(self, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        arguments, results, kept, incoming, backend = self.plan

        def filled(_: str, leaf: Any) -> torch.Tensor:
            if not isinstance(leaf, Input):
                return leaf.clone()
            return tensors[leaf.name].to(leaf.wanted) if tensors[leaf.name].dtype == leaf.given else tensors[leaf.name]

        given = mapped(filled, arguments)
        module = self.module if backend is None else torch.compile(self.module, backend=backend, dynamic=False)
        made = tensors_of(module(*given["args"], **given["kwargs"]), "output") | state_of(given)
        found = {}
        for name, path in results.items():
            result = made[path]
            if kept is not None and result.shape[:2] == kept.shape and result.is_floating_point():
                result = result.where(kept.view(*kept.shape, *[1] * (result.dim() - 2)), 0)
            if name in incoming and result.requires_grad:
                result = result.view_as(result)
                result.register_hook(functools.partial(_in_its_place, incoming[name]))
            found[name] = result
        return found


def _in_its_place(real: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return real.to(gradient, copy=True)  # a backward may write to it
