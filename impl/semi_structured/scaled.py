"""`scaled_linear`, the product of an e4m3 input and an e4m3 2:4 weight, and the op behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from impl import compat
from impl.dispatch import is_plain_cuda_call, refuse_tangents
from impl.semi_structured import ops
from impl.semi_structured.backends import float8, native
from impl.semi_structured.format import FLOAT8, SCALED_DTYPES
from impl.semi_structured.tensor import SemiStructuredTensor

_library = torch.library.Library("impl", "FRAGMENT")
_library.define(
    "semi_structured_scaled_linear(Tensor x, Tensor[] packed, SymInt[] shape, Tensor x_scale, Tensor weight_scale, "
    "Tensor? bias, ScalarType out_dtype, bool fast_accum=False) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_op = torch.ops.impl.semi_structured_scaled_linear.default


def scaled_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    fast_accum: bool = False,
) -> Tensor:
    """`(x * x_scale) @ (weight * weight_scale[:, None]).T + bias`, in one kernel.

    x (..., K) and the 2:4 weight (N, K) are float8_e4m3fn. The scales are float32, of shapes (..., 1) and (N,) or of
    one element each. `out_dtype` is bfloat16, float16 or float32, and the bias (N,) is converted to it.

    `fast_accum=True` leaves whole sums in the tensor cores, which keep only about 14 bits of them.
    """
    if not isinstance(weight, SemiStructuredTensor):
        raise TypeError(f"scaled_linear needs a weight from to_sparse_semi_structured, got {type(weight).__name__}")
    dense = {"x": x, "x_scale": x_scale, "weight_scale": weight_scale} | ({} if bias is None else {"bias": bias})
    for name, tensor in dense.items():
        if not isinstance(tensor, Tensor) or isinstance(tensor, SemiStructuredTensor) or tensor.layout != torch.strided:
            raise TypeError(f"scaled_linear needs a plain dense tensor as {name}, got {type(tensor).__name__}")
    refuse_tangents("scaled_linear", *dense.values())
    with compat.DisableTorchFunctionSubclass():
        if weight.dtype != FLOAT8:
            raise RuntimeError(f"scaled_linear needs a weight of dtype {FLOAT8}, got {weight.dtype}")
        if weight.dim() != 2 or weight.transposed:
            raise RuntimeError("scaled_linear needs an (N, K) weight whose rows are 2:4, not a transpose or a batch")
        if weight.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("scaled_linear gives its weight no gradient: set its requires_grad to False")
        packed, shape, _ = SemiStructuredTensor.operands(weight)
    run = _scaled_linear if is_plain_cuda_call(*dense.values(), packed[0]) else _op
    return run(x, packed, shape, x_scale, weight_scale, bias, out_dtype, fast_accum)


def _scaled_linear(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: Sequence[int],
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Tensor:
    _check(x, packed, shape, x_scale, weight_scale, bias, out_dtype)
    native.check(packed, (shape[0], shape[1]), FLOAT8)
    product = float8.prepare_scaled(x.shape, shape[0], out_dtype, x.device, fast_accum)
    return product(x, *packed, None if bias is None else bias.to(out_dtype), None, 1.0, (x_scale, weight_scale))


def _fake(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: Sequence[int],
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Tensor:
    _check(x, packed, shape, x_scale, weight_scale, bias, out_dtype)
    return x.new_empty((*x.shape[:-1], shape[0]), dtype=out_dtype)


def _check(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: Sequence[int],
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> None:
    features, columns = shape
    if x.dtype != FLOAT8:
        raise RuntimeError(f"scaled_linear needs x of dtype {FLOAT8}, got {x.dtype}")
    if out_dtype not in SCALED_DTYPES:
        raise ValueError(f"out_dtype cannot be {out_dtype}; the choices are {', '.join(map(str, SCALED_DTYPES))}")
    ops.check_operands(x, packed, features, columns)
    for name, scale, whole in (("x_scale", x_scale, (*x.shape[:-1], 1)), ("weight_scale", weight_scale, (features,))):
        if scale.dtype != torch.float32 or not (scale.shape == whole or scale.numel() == 1):
            raise RuntimeError(
                f"{name} must be float32, with shape {whole} or one element, "
                f"got {scale.dtype} of shape {tuple(scale.shape)}"
            )
    if bias is not None and (bias.shape != (features,) or not bias.is_floating_point()):
        raise RuntimeError(
            f"the bias must be floating-point, with shape ({features},), got {bias.dtype} of shape {tuple(bias.shape)}"
        )
    for name, tensor in (("x_scale", x_scale), ("weight_scale", weight_scale), ("the bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"expected one device, but {name} is on {tensor.device}, the input on {x.device}")


def _save_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, packed, ctx.shape, x_scale, weight_scale, *_ = inputs
    ctx.save_for_backward(x, x_scale, weight_scale, *packed)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    """In float32. Autograd converts each gradient to its input's dtype."""
    x, x_scale, weight_scale, *packed = ctx.saved_tensors
    for_x, _, _, for_x_scale, for_weight_scale, for_bias, *options = ctx.needs_input_grad
    grad, of_features = grad.float(), weight_scale.flatten()
    of_rows = x_scale.reshape(()) if x_scale.numel() == 1 else x_scale
    grad_x = grad_x_scale = grad_weight_scale = None
    if for_x:
        weight = ops.unpack(packed, ctx.shape, "native", FLOAT8).float()
        grad_x = (grad * of_rows * of_features) @ weight
    if for_x_scale or for_weight_scale:
        one = grad.new_ones(1)
        weighted_sums = grad * _op(x, packed, ctx.shape, one, one, None, torch.float32)
        grad_x_scale = (weighted_sums * of_features).sum_to_size(of_rows.shape).view_as(x_scale)
        grad_weight_scale = (weighted_sums * of_rows).sum_to_size(of_features.shape).view_as(weight_scale)
    grad_bias = grad.sum_to_size(grad.shape[-1]) if for_bias else None
    return grad_x, [None] * len(packed), None, grad_x_scale, grad_weight_scale, grad_bias, *[None] * len(options)


_library.impl("semi_structured_scaled_linear", _scaled_linear, "CompositeExplicitAutograd")
torch.library.register_fake(_op, _fake, lib=_library)
torch.library.register_autograd(_op, _backward, setup_context=_save_for_backward, lib=_library)
