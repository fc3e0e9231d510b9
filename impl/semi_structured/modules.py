"""Making the linear layers of a model 2:4 sparse."""

from collections.abc import Callable

from torch import nn

from impl.semi_structured.backends import find_backend
from impl.semi_structured.format import DTYPES, prune_2_4
from impl.semi_structured.tensor import SemiStructuredTensor, to_sparse_semi_structured


def sparsify(
    model: nn.Module,
    *,
    prune: bool = True,
    backend: str = "native",
    where: Callable[[str, nn.Linear], bool] | None = None,
) -> nn.Module:
    """Gives the `nn.Linear` layers of `model` frozen 2:4 weights, in place, and returns `model`.

    `where(name, layer)` picks the layers. By default it is all that can be 2:4: `in_features` is a multiple of 4,
    and the weight is a plain parameter that no other kind of module shares. With `prune=False` the weights must
    be 2:4 already. If any layer is refused, none is changed.
    """
    find_backend(backend)
    used_elsewhere = {
        id(parameter)
        for module in model.modules()
        if not isinstance(module, nn.Linear)
        for parameter in module.parameters(recurse=False)
    }
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and not isinstance(layer.weight, SemiStructuredTensor)
        and (where(name, layer) if where else _can_be_sparse(layer) and id(layer.weight) not in used_elsewhere)
    }
    converted: dict[int, nn.Parameter] = {}  # by identity, so that tied weights stay tied
    for name, layer in layers.items():
        if id(layer.weight) not in converted:
            converted[id(layer.weight)] = _convert(name, layer, prune, backend)
    for layer, weight in [(layer, converted[id(layer.weight)]) for layer in layers.values()]:
        layer.weight = weight
    return model


def _can_be_sparse(layer: nn.Linear) -> bool:
    return type(layer.weight) is nn.Parameter and layer.in_features % 4 == 0 and layer.weight.dtype in DTYPES


def _convert(name: str, layer: nn.Linear, prune: bool, backend: str) -> nn.Parameter:
    try:
        if type(layer.weight) is not nn.Parameter:
            raise ValueError("its weight is computed or lazy, not a plain parameter")
        dense = prune_2_4(layer.weight.detach()) if prune else layer.weight
        return nn.Parameter(to_sparse_semi_structured(dense, backend=backend, check=not prune), requires_grad=False)
    except ValueError as error:
        raise ValueError(f"cannot sparsify layer {name!r}: {error}") from None
