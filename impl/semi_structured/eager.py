"""A short cut for plain inference on a GPU, where the dispatcher and the checks would cost more than the kernel.

It takes only calls that are valid and that nothing is watching. All others go to the op, which reports errors.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from impl.semi_structured.epilogue import result_dtype
from impl.semi_structured.hardware import has_sparse_cores
from impl.semi_structured.kernels.launch import Product, prepare
from impl.semi_structured.tensor import SemiStructuredTensor

_PLAIN = (Tensor, torch.nn.Parameter)


def try_linear(x: Any, weight: Any, bias: Any, activation: str | None, flip: bool = False) -> Tensor | None:
    """`activation(x @ weight.T + bias)`, or with `weight` as it is if `flip`. None if the call must go the long way."""
    if type(weight) is not SemiStructuredTensor or weight.backend != "native" or weight.transposed != flip:
        return None
    values = weight.packed_values  # type: ignore[attr-defined]
    if type(values) is not Tensor or not _is_plain(x) or not (bias is None or _is_plain(bias)) or _is_watched():
        return None
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return None
    bias_kind = None if bias is None else (bias.shape, bias.dtype, bias.device)
    product = _product(
        x.shape, x.dtype, x.device, weight.shape, values.dtype, values.device, flip, bias_kind, activation
    )
    return product and product(x, values, weight.packed_metadata, bias, activation, 1.0)  # type: ignore[attr-defined]


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `jit.trace` is at work. They know only aten's ops."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing()


def _is_watched() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
        or is_transformed()
        or torch.autograd.profiler._is_profiler_enabled
    )


@functools.lru_cache(maxsize=4096)
def _product(
    x_shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    weight_shape: torch.Size,
    weight_dtype: torch.dtype,
    weight_device: torch.device,
    flip: bool,
    bias_kind: tuple | None,
    activation: str | None,
) -> Product | None:
    if len(weight_shape) != 2 or (dtype, device) != (weight_dtype, weight_device):
        return None
    features, columns = reversed(weight_shape) if flip else weight_shape
    is_valid = (
        x_shape[-1:] == (columns,)
        and bias_kind in (None, ((features,), result_dtype(dtype), device))
        and (dtype.is_floating_point or activation in (None, "relu"))
    )
    if not (is_valid and features and x_shape.numel() and has_sparse_cores(device, dtype)):
        return None
    return prepare(x_shape, features, dtype, device)
