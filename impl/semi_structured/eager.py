"""A short cut for plain eager calls, where the dispatcher and the checks would cost more than the kernel.

It takes only calls that are valid and that nothing is watching. All others go to the op, which reports errors.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from impl import compat
from impl.dispatch import is_inside_compile, is_plain, is_watched
from impl.semi_structured import fallback, ops
from impl.semi_structured.backends import BACKENDS
from impl.semi_structured.epilogue import Product, result_dtype
from impl.semi_structured.format import FLOAT8
from impl.semi_structured.tensor import SemiStructuredTensor


def try_linear(x: Any, weight: Any, bias: Any, activation: str | None, flip: bool = False) -> Tensor | None:
    """`activation(x @ weight.T + bias)`, or with `weight` as it is if `flip`. None if the call must go the long way."""
    if type(weight) is not SemiStructuredTensor or weight.transposed != flip:
        return None
    packed, backend = weight.packed(), weight.backend
    if type(packed[0]) is not Tensor or not is_plain(x) or not (bias is None or is_plain(bias)) or is_watched():
        return None
    bias_kind = None if bias is None else (bias.shape, bias.dtype, bias.device)
    layer = _layer(
        x.shape, x.dtype, x.device, backend, weight.shape, weight.dtype, weight.device, flip, bias_kind, activation
    )
    if layer is None:
        return None
    if is_grad_enabled():
        if weight.requires_grad:
            return None
        if x.requires_grad or (bias is not None and bias.requires_grad):
            return None if activation else _through_frozen_weight(x, bias, (layer, packed))
    return layer.product(x, *packed, bias, activation, 1.0)


class _ThroughFrozenWeight(torch.autograd.Function):
    """The op's own derivative, for a fraction of its host time. Each argument of `forward` adds to that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: tuple["_Layer", list[Tensor]]) -> Tensor:
        ctx.layer, packed = layer
        ctx.save_for_backward(*packed)
        return ctx.layer.product(x, *packed, bias, None, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, needs_bias, _ = ctx.needs_input_grad
        layer, grad_x = ctx.layer, None
        if needs_x:
            needs_the_op = is_inside_compile() or is_grad_enabled() or is_watched() or not is_plain(grad)
            if needs_the_op or layer.transposed_product is None:
                grad_x = ops.linear(grad, ctx.saved_tensors, (grad.shape[-1], layer.columns), layer.backend, True)
            else:
                grad_x = layer.transposed_product(grad, *ctx.saved_tensors, None, None, 1.0)
        return grad_x, grad.sum_to_size(grad.shape[-1]) if needs_bias else None, None


# The C++ half of `apply`. The Python half only serves `torch.func`, whose calls never come this way.
_through_frozen_weight = super(torch.autograd.Function, _ThroughFrozenWeight).apply
# Likewise, the engine calls `backward` itself, and not a Python method that first chooses between that and `vjp`.
compat.node_class(_ThroughFrozenWeight).apply = _ThroughFrozenWeight.backward


@dataclass
class _Layer:
    """What the sizes of a call decide. Autograd gives a gradient the result's shape, dtype and device."""

    product: Product
    result_shape: torch.Size
    columns: int
    dtype: torch.dtype
    device: torch.device
    backend: str

    @functools.cached_property
    def transposed_product(self) -> Product | None:
        """`x @ W` in one kernel, or else by one dense product."""
        library, shape, dtype = BACKENDS[self.backend], (self.result_shape[-1], self.columns), self.dtype
        if product := library.prepare_transposed(self.result_shape, self.columns, dtype, self.device):
            return product
        if self.device.type != "cuda" or self.columns > fallback.slab_rows(shape[0], dtype, self.device):
            return None
        count = len(library.INNER_TENSORS)  # no epilogue follows them in a backward
        return lambda x, *rest: x @ library.unpack(rest[:count], shape, dtype, range(shape[0]), range(shape[1]))


@functools.lru_cache(maxsize=4096)
def _layer(
    x_shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    backend: str,
    weight_shape: torch.Size,
    weight_dtype: torch.dtype,
    weight_device: torch.device,
    flip: bool,
    bias_kind: tuple | None,
    activation: str | None,
) -> _Layer | None:
    if len(weight_shape) != 2 or (dtype, device) != (weight_dtype, weight_device) or dtype == FLOAT8:
        return None
    features, columns = reversed(weight_shape) if flip else weight_shape
    is_valid = (
        x_shape[-1:] == (columns,)
        and bias_kind in (None, ((features,), result_dtype(dtype), device))
        and (dtype.is_floating_point or activation in (None, "relu"))
    )
    if not (is_valid and features and x_shape.numel() and device.type in ("cpu", "cuda")):
        return None
    product = BACKENDS[backend].prepare(x_shape, features, dtype, device)
    return product and _Layer(product, torch.Size((*x_shape[:-1], features)), columns, dtype, device, backend)
