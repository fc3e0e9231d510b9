"""Making the linear layers of a model 2:4 sparse, and dense again."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from impl.semi_structured import summary
from impl.semi_structured.backends import computes_in_float8, find_backend
from impl.semi_structured.calibration import Batch, as_batches, hessians
from impl.semi_structured.format import DTYPES, FLOAT8, SCALED_DTYPES, check_weight, pattern_violation, prune_2_4
from impl.semi_structured.layers import is_conv1d, is_linear
from impl.semi_structured.second_order import prune_with_hessian
from impl.semi_structured.tensor import SemiStructuredTensor, to_sparse_semi_structured

_TRAINABLE = "_trainable_when_dense"  # an attribute of a layer: the names of the parameters that were frozen here
_NOT_PLAIN = "its weight is computed or lazy, not a plain parameter"
_NOT_REACHED = "no calibration batch called its layer"


def sparsify(
    model: nn.Module,
    *,
    calibration: Iterable[Batch] | None = None,
    prune: bool = False,
    backend: str = "native",
    where: Callable[[str, Any], bool] | None = None,
    dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> nn.Module:
    """Gives the `nn.Linear` and transformers' `Conv1D` layers of `model` frozen 2:4 weights, in place, and returns it.

    The weights must be 2:4 already, unless you say how to prune them. `calibration` takes batches of typical inputs,
    each a tensor, a tuple or a dict for `model(...)`, and prunes so that each layer's output on them changes little.
    `prune=True` prunes by magnitude, which costs a trained model much of its quality.

    `where(name, layer)` picks the layers. By default it is all that can be 2:4: the number of input features is a
    multiple of 4, and the weight is a plain parameter that no other kind of module shares. The logger "impl" says
    which weights stay dense, and converting none is a warning. After an error or an interrupt the model is as it was.

    With `dtype=torch.float8_e4m3fn` the layers compute in float8, and still take and give the model's dtype.
    `fast_accum=True` then trades the accuracy of long sums for speed.

    Examples:
        >>> model = impl.sparsify(torch.nn.Linear(64, 32), calibration=[torch.randn(512, 64)])
        >>> int(model.weight.to_dense().count_nonzero())
        1024
    """
    if calibration is not None and prune:
        raise ValueError("sparsify prunes either by calibration= or, with prune=True, by magnitude: pass only one")
    backend = _backend_for(dtype, backend, fast_accum)
    batches = None if calibration is None else as_batches(calibration)
    layers, skipped = _choose_layers(model, where, backend)
    _warn_of_broken_ties(model, layers)
    with _restoring_on_failure(layers):
        if batches and layers:
            with contextlib.closing(hessians(model, layers, batches)) as statistics:
                for name, hessian in statistics:
                    _convert(layers, name, functools.partial(prune_with_hessian, hessian=hessian), backend)
        else:
            for name in layers:
                _convert(layers, name, prune_2_4 if prune else _as_it_is, backend)
        unreached = {name: _NOT_REACHED for name, layer in layers.items() if not _is_sparse(layer)}
        # In here, since a filter may turn a warning into an error.
        summary.report(model, [name for name in layers if name not in unreached], skipped | unreached)
    return model


def densify(model: nn.Module) -> nn.Module:
    """Gives every 2:4 parameter of `model` its dense form, in place, and returns `model`.

    Pruned entries stay zero. A weight that was trainable before `sparsify` is trainable again.

    Examples:
        >>> impl.densify(impl.sparsify(torch.nn.Linear(64, 32), prune=True)).weight.requires_grad
        True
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


def _backend_for(dtype: torch.dtype | None, backend: str, fast_accum: bool) -> str:
    find_backend(backend)
    if dtype not in (None, FLOAT8):
        raise ValueError(f"sparsify's dtype can be {FLOAT8} or None, got {dtype}; for another, call model.to(dtype)")
    if dtype and backend == "cusparselt":
        raise ValueError(f"dtype {FLOAT8} runs on our own kernels, not on the back end 'cusparselt'")
    if dtype and backend == "native":
        backend = "float8"
    if fast_accum and not computes_in_float8(backend):
        raise ValueError(f"fast_accum applies only to float8 sums: pass dtype={FLOAT8} with it")
    return "float8_fast_accum" if fast_accum else backend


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
        if _is_sparse(layer):
            reason = summary.ALREADY_SPARSE
        elif where:
            reason = None if where(name, layer) else summary.NOT_CHOSEN
        else:
            reason = _obstacle(layer, backend, used_elsewhere)
        if reason:
            skipped[name] = reason
            continue
        with _naming(name):  # `where` may pick any layer, and calibration should not find that out an hour later
            if type(layer.weight) is not nn.Parameter:
                raise ValueError(_NOT_PLAIN)
            check_weight(_by_output_feature(layer))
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
    if (
        layer.weight.dtype not in (SCALED_DTYPES if computes_in_float8(backend) else DTYPES)
        or layer.weight.dtype == FLOAT8
    ):
        return f"its weight is {layer.weight.dtype}"
    return None


def _by_output_feature(layer: Any) -> Tensor:
    weight = layer.weight.detach()
    return weight.t() if is_conv1d(layer) else weight


def _is_sparse(layer: Any) -> bool:
    return isinstance(layer.weight, SemiStructuredTensor)


def _as_it_is(dense: Tensor) -> Tensor:
    if violation := pattern_violation(dense):
        raise ValueError(
            f"{violation}. Pass calibration=batches to prune it with the least loss of quality, "
            "prune=True to prune it by magnitude, or where= to leave the layer out."
        )
    return dense


def _convert(layers: dict[str, Any], name: str, pruned: Callable[[Tensor], Tensor], backend: str) -> None:
    """Converts the layer of this name, and those that are tied to it."""
    layer, old = layers[name], layers[name].weight
    if _is_sparse(layer):
        return
    with _naming(name):
        sparse = to_sparse_semi_structured(pruned(_by_output_feature(layer)), backend=backend, check=False)
    new = nn.Parameter(sparse.t() if is_conv1d(layer) else sparse, requires_grad=False)
    for tied in layers.values():
        if tied.weight is old:
            replace_parameter(tied, "weight", new)


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot sparsify layer {layer!r}: {error}") from None


@contextlib.contextmanager
def _restoring_on_failure(layers: dict[str, Any]) -> Iterator[None]:
    weights = [layer.weight for layer in layers.values()]
    try:
        yield
    except BaseException:
        for layer, weight in zip(layers.values(), weights):
            replace_parameter(layer, "weight", weight)
        raise


def _warn_of_broken_ties(model: nn.Module, layers: dict[str, Any]) -> None:
    chosen = {id(layer) for layer in layers.values()}
    staying = _own_parameter_ids(module for module in model.modules() if id(module) not in chosen)
    if untied := [name for name, layer in layers.items() if id(layer.weight) in staying]:
        names = summary.listed(untied)
        message = f"sparsify unties the weight of {names} from a module that stays dense, also after densify"
        warnings.warn(message, stacklevel=3)
