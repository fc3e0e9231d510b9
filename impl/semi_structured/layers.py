"""The linear layers that can hold a 2:4 weight, and the class that a layer takes on while it holds one.

Dynamo makes a tensor subclass an input of its graph, and every call then unwraps it in Python, which takes longer
than a small product. The `forward` here reads the packed tensors off the weight, so only they enter the graph.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from impl.semi_structured import eager, ops
from impl.semi_structured.products import autocast
from impl.semi_structured.tensor import SemiStructuredTensor


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (in, out). It is known by name, so that transformers is not imported."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__) and hasattr(module, "nf")


def update_class(module: nn.Module) -> None:
    """Call it when a module's weight has turned sparse or dense. A layer with a `forward` of its own keeps it."""
    is_sparse = isinstance(getattr(module, "weight", None), SemiStructuredTensor)
    kind: Any = type(module)
    if is_sparse and kind.forward is nn.Linear.forward:
        module.__class__ = _sparse_class(kind, False)
    elif is_sparse and is_conv1d(module) and kind.forward.__qualname__ == "Conv1D.forward":
        module.__class__ = _sparse_class(kind, True)
    elif not is_sparse and "dense_class" in vars(kind):
        module.__class__ = vars(kind)["dense_class"]


class _SparseLayer(nn.Module):
    dense_class: type[nn.Module]
    weight_is_transposed: bool
    weight: Any
    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        y = None
        if torch.compiler.is_dynamo_compiling():
            # An exported program keeps its weights whole. Torch 2.11's `is_exporting()` is true under any Dynamo.
            if not torch.compiler._is_exporting_flag:
                y = _opened_linear(input, self.weight, self.bias, self.weight_is_transposed)
        elif not (torch._C._is_any_autocast_enabled() or torch._C._is_torch_function_mode_enabled()):
            with torch._C.DisableTorchFunctionSubclass():  # where `F.linear` would arrive, some microseconds later
                y = eager.try_linear(input, self.weight, self.bias, None, self.weight_is_transposed)
        return self.dense_class.forward(self, input) if y is None else y

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot read this `forward`, so it gets a layer of the dense class with the same parameters."""
        twin = object.__new__(self.dense_class)
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """Pickle cannot find a class that was made at run time."""
        return _new_layer, (self.dense_class, self.weight_is_transposed), self.__getstate__()


@functools.cache
def _sparse_class(dense_class: type[nn.Module], weight_is_transposed: bool) -> type[nn.Module]:
    """It keeps the name, by which libraries and users know the layer."""
    attributes = {"dense_class": dense_class, "weight_is_transposed": weight_is_transposed, "__module__": __name__}
    return type(dense_class.__name__, (_SparseLayer, dense_class), attributes)


def _new_layer(dense_class: Any, weight_is_transposed: bool) -> nn.Module:
    """Pickled models name this function."""
    return object.__new__(_sparse_class(dense_class, weight_is_transposed))


def _opened_linear(x: Any, weight: Any, bias: Any, transposed: bool) -> Tensor | None:
    """None for an unusual call, which the subclass's handlers take."""
    if not isinstance(weight, SemiStructuredTensor) or weight.transposed != transposed or weight.dim() != 2:
        return None
    if weight.requires_grad and torch.is_grad_enabled():
        return None
    if torch.is_autocast_enabled(weight.device.type):
        if weight.dtype != torch.get_autocast_dtype(weight.device.type):
            return None
        x, bias = autocast(x, weight.dtype), autocast(bias, weight.dtype)
    if x.dtype != weight.dtype or not x.is_floating_point():
        return None
    packed, shape, backend = SemiStructuredTensor.operands(weight)
    return ops.linear(x, packed, shape, backend, False, bias)
