"""The linear layers that can hold a 2:4 weight."""

from torch import nn


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (in, out). It is known by name, so that transformers is not imported."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__) and hasattr(module, "nf")


def _new_layer(layer_class: type[nn.Module], weight_is_transposed: bool) -> nn.Module:
    """Some whole models that users have pickled name this function, so it must stay."""
    return object.__new__(layer_class)
