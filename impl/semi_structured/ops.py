"""The `torch.library` ops on packed tensors: schemas, validation, fakes and the backward."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor

from impl import compat
from impl.semi_structured import fallback
from impl.semi_structured.backends import computes_in_float8, find_backend
from impl.semi_structured.epilogue import ACTIVATIONS, Product, activation_gradient, result_dtype
from impl.semi_structured.format import FLOAT8, check_dtype
from impl.semi_structured.hardware import has_product_kernel

_library = torch.library.Library("impl", "FRAGMENT")
_library.define(
    "semi_structured_linear(Tensor x, Tensor[] packed, SymInt[] shape, str backend, bool transposed=False, "
    "Tensor? bias=None, str? activation=None, float alpha=1.0) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    "semi_structured_unpack(Tensor[] packed, SymInt[] shape, str backend, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
linear = torch.ops.impl.semi_structured_linear.default
unpack = torch.ops.impl.semi_structured_unpack.default


def _linear(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: Sequence[int],
    backend: str,
    transposed: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
) -> Tensor:
    """`activation(alpha * x @ W.T + bias)`, contiguous, for the packed W of this `shape`; `x @ W` if `transposed`."""
    features = _check_linear(x, packed, shape, transposed, bias, activation, alpha)
    library, dtype = find_backend(backend), x.dtype
    rows, columns = shape = shape[0], shape[1]
    library.check(packed, shape, dtype)
    prepare = library.prepare_transposed if transposed else library.prepare
    if features and x.numel() and (product := prepare(x.shape, features, dtype, x.device)):
        return product(x, *packed, bias, activation, alpha)

    def slab_of(some: range) -> Tensor:
        if transposed:
            return library.unpack(packed, (rows, columns), dtype, range(rows), some).t()
        return library.unpack(packed, (rows, columns), dtype, some, range(columns))

    return fallback.linear(x, slab_of, features, bias, activation, alpha)


def _fake_linear(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: Sequence[int],
    backend: str,
    transposed: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
) -> Tensor:
    features = _check_linear(x, packed, shape, transposed, bias, activation, alpha)
    find_backend(backend).check(packed, (shape[0], shape[1]), x.dtype)
    if compat.is_inductor_loaded():  # it calls the fake first
        from impl.semi_structured import lowering

        lowering.register(linear)
    return x.new_empty((*x.shape[:-1], features), dtype=result_dtype(x.dtype))


def linear_into(x: Tensor, *operands: Tensor, options: tuple, out: Tensor) -> None:
    """What Inductor's code calls in place of the op (see lowering.py). The fake has checked the operands.

    Code in Inductor's cache names this function, so its name and its parameters must stay.
    """
    backend, transposed, has_bias, activation, alpha = options
    packed, bias = (operands[:-1], operands[-1]) if has_bias else (operands, None)
    if product := _writing_product(x.shape, out.shape[-1], x.dtype, x.device, backend, transposed):
        product(x, *packed, bias, activation, alpha, out=out)
        return
    shape = (x.shape[-1], out.shape[-1]) if transposed else (out.shape[-1], x.shape[-1])
    out.copy_(_linear(x, packed, shape, backend, transposed, bias, activation, alpha))


@functools.lru_cache(maxsize=4096)
def _writing_product(
    x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device, backend: str, transposed: bool
) -> Product | None:
    """The product, if it is one of our CUDA kernels. Only those take an `out`."""
    is_ours = backend != "cusparselt" and has_product_kernel(device, FLOAT8 if computes_in_float8(backend) else dtype)
    if not (is_ours and features and x_shape.numel()):
        return None
    library = find_backend(backend)
    return (library.prepare_transposed if transposed else library.prepare)(x_shape, features, dtype, device)


def _check_linear(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: Sequence[int],
    transposed: bool,
    bias: Tensor | None,
    activation: str | None,
    alpha: float,
) -> int:
    """Returns the number of output features."""
    features, depth = reversed(shape) if transposed else shape
    dtype, device = x.dtype, x.device
    check_dtype(dtype)
    if dtype == FLOAT8:
        raise RuntimeError(f"a product in {FLOAT8} needs scales: call impl.scaled_linear")
    check_operands(x, packed, features, depth)
    if bias is not None:
        if bias.shape != (features,):
            raise RuntimeError(f"the bias must have shape ({features},), got {tuple(bias.shape)}")
        if bias.dtype != result_dtype(dtype):
            raise RuntimeError(f"the bias must have the result's dtype, {result_dtype(dtype)}, got {bias.dtype}")
        if bias.device != device:
            raise RuntimeError(f"expected one device, but the bias is on {bias.device}, the input on {device}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; the choices are {', '.join(map(repr, ACTIVATIONS))}")
    if dtype == torch.int8 and (activation not in (None, "relu") or alpha != 1):
        raise ValueError(f"an int8 product takes only 'relu' and alpha 1, got {activation!r} and alpha {alpha}")
    return features


def check_operands(x: Tensor, packed: Sequence[Tensor], features: int, depth: int) -> None:
    if x.dim() == 0 or x.shape[-1] != depth:
        raise RuntimeError(
            f"shapes cannot be multiplied: the 2:4 weight ({features} x {depth}) takes {depth} input features, "
            f"and the dense operand has shape {tuple(x.shape)}"
        )
    for part in packed:
        if part.device != x.device:
            raise RuntimeError(f"expected one device, but the 2:4 weight is on {part.device}, the input on {x.device}")


def _save_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, packed, ctx.shape, ctx.backend, ctx.transposed, bias, ctx.activation, ctx.alpha = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*((x, bias) if ctx.activation else (None, None)), *packed)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    x, bias, *packed = ctx.saved_tensors
    weight = packed, ctx.shape, ctx.backend
    if ctx.activation:  # the fused kernel never stored the activation's input
        grad = activation_gradient(ctx.activation, grad, linear(x, *weight, ctx.transposed, bias, None, ctx.alpha))
    grad_x = linear(grad, *weight, not ctx.transposed, None, None, ctx.alpha) if ctx.needs_input_grad[0] else None
    grad_bias = grad.sum_to_size(grad.shape[-1]) if ctx.has_bias else None
    gradients = (grad_x, [None] * len(packed), None, None, None, grad_bias, None, None)
    return gradients[: len(ctx.needs_input_grad)]


def _unpack(packed: Sequence[Tensor], shape: Sequence[int], backend: str, dtype: torch.dtype) -> Tensor:
    library, (rows, columns) = find_backend(backend), shape
    library.check(packed, (rows, columns), dtype)
    dense = library.unpack(packed, (rows, columns), dtype, range(rows), range(columns))
    is_fresh = not compat.is_view(dense) and dense.stride() == (columns, 1)  # not part of a padded matrix
    return dense if is_fresh else _fake_unpack(packed, shape, backend, dtype).copy_(dense)


def _fake_unpack(packed: Sequence[Tensor], shape: Sequence[int], backend: str, dtype: torch.dtype) -> Tensor:
    return packed[0].new_empty(shape, dtype=dtype)


def _bypass_autograd(device_key: DispatchKey, autograd_key: str) -> None:
    """Spares a call that needs no gradient a second trip through the dispatcher. Training graphs make such calls."""
    with_autograd = torch.library.get_kernel(linear, autograd_key)

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        is_last_stop = (keys & compat.keys_after_autograd).highestPriorityTypeId() == device_key
        if is_last_stop and not (torch.is_grad_enabled() and compat.any_requires_grad(*arguments)):
            return _linear(*arguments)
        return with_autograd.call_boxed(keys, *arguments)

    _library.impl("semi_structured_linear", kernel, autograd_key, with_keyset=True)


_library.impl("semi_structured_linear", _linear, "CompositeExplicitAutograd")
_library.impl("semi_structured_unpack", _unpack, "CompositeExplicitAutograd")
torch.library.register_fake(linear, _fake_linear, lib=_library)
torch.library.register_fake(unpack, _fake_unpack, lib=_library)
torch.library.register_autograd(linear, _backward, setup_context=_save_for_backward, lib=_library)
_bypass_autograd(DispatchKey.CPU, "AutogradCPU")
_bypass_autograd(DispatchKey.CUDA, "AutogradCUDA")
