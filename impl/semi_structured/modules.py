"""Making the linear layers of a model 2:4 sparse, and dense again."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from impl.semi_structured.backends import find_backend
from impl.semi_structured.format import DTYPES, FLOAT8, SCALED_DTYPES, prune_2_4
from impl.semi_structured.layers import is_conv1d, is_linear
from impl.semi_structured.tensor import SemiStructuredTensor, to_sparse_semi_structured

_log = logging.getLogger("impl")
_TRAINABLE = "_trainable_when_dense"  # an attribute of a layer: the names of the parameters that were frozen here
_NOT_CHOSEN, _ALREADY_SPARSE = "`where` left it out", "it is 2:4 already"
_NOT_PLAIN = "its weight is computed or lazy, not a plain parameter"


def sparsify(
    model: nn.Module,
    *,
    prune: bool = True,
    backend: str = "native",
    where: Callable[[str, Any], bool] | None = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Gives the `nn.Linear` and transformers' `Conv1D` layers of `model` frozen 2:4 weights, in place, and returns it.

    `where(name, layer)` picks the layers. By default it is all that can be 2:4: the number of input features is a
    multiple of 4, and the weight is a plain parameter that no other kind of module shares. With `prune=False` the
    weights must be 2:4 already. If any layer is refused, none is changed.

    With `dtype=torch.float8_e4m3fn` the layers compute in float8, and still take and give the model's dtype.
    The logger "impl" says which layers were converted and which skipped, and converting none is a warning.
    """
    backend = _backend_for(dtype, backend)
    layers, skipped = _choose_layers(model, where, backend)
    converted: dict[int, nn.Parameter] = {}  # by identity, so that tied weights stay tied
    for name, layer in layers.items():
        if id(layer.weight) not in converted:
            converted[id(layer.weight)] = _convert(name, layer, prune, backend)
    _report(list(layers), skipped)  # first, since a filter may turn a warning into an error
    _warn_of_broken_ties(model, layers)
    new_weights = [converted[id(layer.weight)] for layer in layers.values()]  # before any old one is freed
    for layer, weight in zip(layers.values(), new_weights):
        replace_parameter(layer, "weight", weight)
    return model


def densify(model: nn.Module) -> nn.Module:
    """Gives every 2:4 parameter of `model` its dense form, in place, and returns `model`.

    Pruned entries stay zero. A weight that was trainable before `sparsify` is trainable again.
    """
    places = defaultdict(list)  # of each weight, which may be tied
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, SemiStructuredTensor):
                places[id(parameter)].append((module, name))
    for owners in places.values():  # one at a time, so that each packed weight is freed before the next grows
        sparse = getattr(*owners[0])
        dense = nn.Parameter(sparse.detach().to_dense().contiguous(), is_trainable_when_dense(*owners[0]))
        for module, name in owners:
            replace_parameter(module, name, dense)
    return model


def replace_parameter(module: nn.Module, name: str, new: nn.Parameter) -> None:
    """Also remembers whether a parameter that turns sparse was trainable."""
    frozen_here = set(getattr(module, _TRAINABLE, ())) - {name}
    if isinstance(new, SemiStructuredTensor) and is_trainable_when_dense(module, name):
        frozen_here.add(name)
    setattr(module, name, new)
    if frozen_here:
        setattr(module, _TRAINABLE, tuple(frozen_here))
    else:
        vars(module).pop(_TRAINABLE, None)


def is_trainable_when_dense(module: nn.Module, name: str) -> bool:
    return getattr(module, name).requires_grad or name in getattr(module, _TRAINABLE, ())


def _backend_for(dtype: torch.dtype | None, backend: str) -> str:
    find_backend(backend)
    if dtype is None:
        return backend
    if dtype != FLOAT8:
        raise ValueError(f"sparsify's dtype can be {FLOAT8} or None, got {dtype}; for another, call model.to(dtype)")
    if backend == "cusparselt":
        raise ValueError(f"dtype {FLOAT8} runs on our own kernels, not on the back end 'cusparselt'")
    return "float8"


def _choose_layers(
    model: nn.Module, where: Callable[[str, Any], bool] | None, backend: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The layers to convert, and why each other linear layer is skipped."""
    used_elsewhere = _own_parameter_ids(module for module in model.modules() if not is_linear(module))
    layers, skipped = {}, {}
    for name, layer in model.named_modules():
        if not is_linear(layer):
            continue
        reason: str | None
        if isinstance(layer.weight, SemiStructuredTensor):
            reason = _ALREADY_SPARSE
        elif where:
            reason = None if where(name, layer) else _NOT_CHOSEN
        else:
            reason = _obstacle(layer, backend, used_elsewhere)
        if reason:
            skipped[name] = reason
        else:
            layers[name] = layer
    return layers, skipped


def _own_parameter_ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}


def _obstacle(layer: Any, backend: str, used_elsewhere: set[int]) -> str | None:
    if type(layer.weight) is not nn.Parameter:
        return _NOT_PLAIN
    if id(layer.weight) in used_elsewhere:
        return "its weight is shared with another kind of module"
    if (columns := _by_output_feature(layer).shape[-1]) % 4:
        return f"its {columns} input features are no multiple of 4"
    if layer.weight.dtype not in (SCALED_DTYPES if backend == "float8" else DTYPES) or layer.weight.dtype == FLOAT8:
        return f"its weight is {layer.weight.dtype}"
    return None


def _by_output_feature(layer: Any) -> Tensor:
    weight = layer.weight.detach()
    return weight.t() if is_conv1d(layer) else weight


def _convert(name: str, layer: Any, prune: bool, backend: str) -> nn.Parameter:
    try:
        if type(layer.weight) is not nn.Parameter:
            raise ValueError(_NOT_PLAIN)
        dense = _by_output_feature(layer)
        sparse = to_sparse_semi_structured(prune_2_4(dense) if prune else dense, backend=backend, check=not prune)
        return nn.Parameter(sparse.t() if is_conv1d(layer) else sparse, requires_grad=False)
    except ValueError as error:
        raise ValueError(f"cannot sparsify layer {name!r}: {error}") from None


def _report(converted: list[str], skipped: dict[str, str]) -> None:
    names_by_reason = defaultdict(list)
    for name, reason in skipped.items():
        names_by_reason[reason].append(name)
    skips = [f"skipped {_listed(names)}: {reason}" for reason, names in names_by_reason.items()]
    if not converted:
        causes = "; ".join(skips) or "the model has no nn.Linear or Conv1D layer"
        warnings.warn(f"sparsify converted no layer: {causes}", stacklevel=3)
        return
    _log.info("sparsify converted %s", _listed(converted))
    for reason, line in zip(names_by_reason, skips):
        _log.log(logging.INFO if reason in (_NOT_CHOSEN, _ALREADY_SPARSE) else logging.WARNING, "sparsify %s", line)


def _warn_of_broken_ties(model: nn.Module, layers: dict[str, Any]) -> None:
    chosen = {id(layer) for layer in layers.values()}
    staying = _own_parameter_ids(module for module in model.modules() if id(module) not in chosen)
    if untied := [name for name, layer in layers.items() if id(layer.weight) in staying]:
        message = f"sparsify unties the weight of {_listed(untied)} from a module that stays dense, also after densify"
        warnings.warn(message, stacklevel=3)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
