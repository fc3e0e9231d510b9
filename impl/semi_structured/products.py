"""Matrix products of the subclass with a dense tensor. Every one becomes a call of the one linear op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from impl import compat
from impl.dispatch import is_transformed
from impl.semi_structured import eager, ops
from impl.semi_structured.epilogue import ACTIVATIONS, result_dtype
from impl.semi_structured.tensor import SemiStructuredTensor, register, unsupported

aten = torch.ops.aten
FUNCTIONS, HANDLERS = SemiStructuredTensor.FUNCTIONS, SemiStructuredTensor.HANDLERS
OPENERS = SemiStructuredTensor.OPENERS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`F.linear` with a 2:4 weight, followed in the same kernel by "relu", "gelu" or "silu".

    Examples:
        >>> weight = impl.to_sparse_semi_structured(torch.tensor([[0.0, -4.0, 0.0, 3.0]]))
        >>> impl.linear(torch.ones(1, 4), weight, activation="relu")
        tensor([[0.]])
    """
    if not isinstance(weight, SemiStructuredTensor):
        raise TypeError(f"impl.linear needs a weight from to_sparse_semi_structured, got {type(weight).__name__}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; the choices are {', '.join(map(repr, ACTIVATIONS))}")
    with compat.DisableTorchFunctionSubclass():
        y = _fused_linear(x, weight, bias, activation)
        return ACTIVATIONS[activation](functional.linear(x, weight, bias)) if y is NotImplemented else y


@register(FUNCTIONS, functional.linear)
def _fused_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Any:
    """Takes `F.linear` whole, before torch splits it into a transpose, a product and an addition."""
    return _whole_linear(input, weight, bias, activation, flip=False)


@register(FUNCTIONS, torch.addmm)
def _whole_addmm(*operands: Any, opens: bool = False, **options: Any) -> Any:
    """The form in which transformers' Conv1D calls its weight."""
    if options or len(operands) != 3 or not all(isinstance(operand, Tensor) for operand in operands):
        return NotImplemented
    bias, x, weight = operands
    return _whole_linear(x, weight, bias, None, flip=True, opens=opens) if x.dim() == 2 else NotImplemented


@register(OPENERS, functional.linear)
def _opened_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Any:
    return _whole_linear(input, weight, bias, activation, flip=False, opens=True)


@register(OPENERS, torch.addmm)
def _opened_addmm(*operands: Any, **options: Any) -> Any:
    return _whole_addmm(*operands, opens=True, **options)


def _whole_linear(x: Any, weight: Any, bias: Any, activation: str | None, flip: bool, opens: bool = False) -> Any:
    """`activation(x @ weight.T + bias)`, or with `weight` as it is if `flip`. It may decline.

    A graph that is being captured gets the packed tensors if `opens`, and otherwise the weight whole.
    """
    if not isinstance(weight, SemiStructuredTensor):
        return NotImplemented
    if compat.is_any_autocast_enabled() and torch.is_autocast_enabled(weight.device.type):
        if weight.dtype != torch.get_autocast_dtype(weight.device.type):
            return NotImplemented  # aten converts the weight
        x, bias = _autocast(x, weight.dtype), _autocast(bias, weight.dtype)
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and (y := eager.try_linear(x, weight, bias, activation, flip)) is not None:
        return y
    if not _can_skip_aten(x, weight) or weight.dim() != 2 or not (bias is None or _is_fusable(bias, weight, flip)):
        return NotImplemented
    if is_compiling and not opens:
        return NotImplemented if flip else torch.ops.impl.sparse_linear.default(x, weight, bias, activation)
    return _apply(x, weight, flip, bias, activation, 1.0)  # Dynamo would make the default alpha an input of its graph


def _autocast(operand: Any, dtype: torch.dtype) -> Any:
    """What autocast does to an operand of a product."""
    is_eligible = isinstance(operand, Tensor) and operand.is_floating_point() and operand.dtype != torch.float64
    return operand.to(dtype) if is_eligible else operand


@register(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _whole_matmul(input: Tensor, other: Tensor, **options: Any) -> Any:
    if options or torch.compiler.is_compiling() or compat.is_any_autocast_enabled():
        return NotImplemented
    if (y := eager.try_linear(input, other, None, None, flip=True)) is not None:
        return y
    return _matmul(input, other) if _can_skip_aten(input, other) or _can_skip_aten(other, input) else NotImplemented


def _open_weight(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Stands in a captured graph with the weight whole. It is opened only when the graph is lowered."""
    return _apply(x, weight, False, bias, activation)


def _can_skip_aten(dense: Any, weight: Any) -> bool:
    """Whether nothing is wanted of aten's layers: the weight's own gradient, or a transform."""
    return (
        isinstance(weight, SemiStructuredTensor)
        and isinstance(dense, Tensor)
        and not (weight.requires_grad and torch.is_grad_enabled())
        and not is_transformed()
    )


def _is_fusable(bias: Tensor, weight: Tensor, flip: bool = False) -> bool:
    features = weight.shape[-1 if flip else -2]
    return not isinstance(bias, SemiStructuredTensor) and bias.dim() == 1 and bias.shape[0] == features


def _apply(
    x: Tensor,
    weight: Any,
    flip: bool,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
) -> Tensor:
    """`activation(alpha * x @ weight.mT + bias)`, or with `weight` as it is if `flip`."""
    if isinstance(x, SemiStructuredTensor):
        raise unsupported("a product with a second 2:4 tensor")
    if x.layout != torch.strided or x.is_nested:
        raise NotImplementedError(f"a 2:4 tensor multiplies only plain dense tensors, not nested or {x.layout} ones")
    dtype = weight.dtype
    if x.dtype != dtype:
        raise RuntimeError(f"expected one dtype, but the 2:4 weight is {dtype} and the dense operand {x.dtype}")
    if weight.dim() > 2:
        x = x.expand(*torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2]), *x.shape[-2:])
    if dtype == torch.int8 and bias is not None and bias.dtype == dtype:
        bias = bias.int()
    return ops.linear(x, *SemiStructuredTensor.operands(weight), weight.transposed != flip, bias, activation, alpha)


@register(HANDLERS, aten.matmul.default)
def _matmul(left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
    if isinstance(right, SemiStructuredTensor):
        return _apply(left, right, True, alpha=alpha)
    if right.dim() < 2:
        return _apply(right, left, False, alpha=alpha)
    return _apply(right.mT, left, False, alpha=alpha).mT.contiguous()


@register(HANDLERS, aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() > 2:
        raise RuntimeError(f"linear expects a matrix as its weight, got shape {tuple(weight.shape)}")
    return _matmul(x, weight.t()) if bias is None else _add_product(bias, x, weight.t(), 1, 1)


def _add_product(addend: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta * addend + alpha * left @ right`"""
    if isinstance(addend, SemiStructuredTensor):
        raise unsupported("use as the addend of a product")
    if addend.dtype not in (left.dtype, result_dtype(left.dtype)):
        raise RuntimeError(f"expected one dtype, but the bias is {addend.dtype} and the product {left.dtype}")
    if addend.device != left.device:
        raise RuntimeError(f"expected one device, but the bias is on {addend.device}, the product on {left.device}")
    is_float = left.is_floating_point()
    fused_alpha = float(alpha) if is_float else 1.0  # a float cannot hold every int32
    is_bias = beta == 1 and isinstance(right, SemiStructuredTensor) and _is_fusable(addend, right, flip=True)
    if is_bias and (is_float or alpha == 1):
        return _apply(left, right, True, addend, alpha=fused_alpha)
    product = _matmul(left, right, fused_alpha)
    if not is_float:
        product.mul_(alpha)
    addend = addend.expand(product.shape)
    return product if beta == 0 else product.add_(addend, alpha=beta)  # as in dense, beta 0 ignores even NaN


def _check_ranks(name: str, left: Tensor, right: Tensor, ranks: tuple[int, int]) -> None:
    if (left.dim(), right.dim()) != ranks or left.shape[:-2] != right.shape[:-2]:
        raise RuntimeError(
            f"{name} needs a {ranks[0]}-D and a {ranks[1]}-D operand with equal batch sizes, "
            f"got shapes {tuple(left.shape)} and {tuple(right.shape)}"
        )


def _write(result: Tensor, out: Tensor) -> Tensor:
    if isinstance(out, SemiStructuredTensor):
        raise unsupported("use as the output of a product")
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"out must have dtype {result.dtype} on device {result.device}, got {out.dtype} on {out.device}"
        )
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _register_with_out(op: Any, handler: Callable[..., Tensor]) -> None:
    HANDLERS[op.default] = handler
    HANDLERS[op.out] = lambda *args, out, **kwargs: _write(handler(*args, **kwargs), out)


def _register_family(plain: str, adding: str, ranks: tuple[int, int]) -> None:
    """Registers a product such as `mm`, with its `addmm` and `addmm_`."""

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        _check_ranks(plain, left, right, ranks)
        return _matmul(left, right)

    def add(addend: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        _check_ranks(adding, left, right, ranks)
        return _add_product(addend, left, right, beta, alpha)

    def add_in_place(addend: Tensor, left: Tensor, right: Tensor, **scalars: Any) -> Tensor:
        result = add(addend, left, right, **scalars)
        if result.shape != addend.shape:
            raise RuntimeError(f"{adding}_ needs shape {tuple(result.shape)} to write to, got {tuple(addend.shape)}")
        return _write(result, addend)

    _register_with_out(getattr(aten, plain), multiply)
    _register_with_out(getattr(aten, adding), add)
    HANDLERS[getattr(aten, adding + "_").default] = add_in_place


_register_family("mm", "addmm", (2, 2))
_register_family("mv", "addmv", (2, 1))
_register_family("bmm", "baddbmm", (3, 3))
_register_with_out(compat.INT_MM, HANDLERS[aten.mm.default])
_register_with_out(aten.matmul, _matmul)
_register_with_out(aten.linear, _linear)

_library = torch.library.Library("impl", "FRAGMENT")
_library.define("sparse_linear(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor")
_library.impl("sparse_linear", _open_weight, "CompositeImplicitAutograd")
OPENERS[torch.ops.impl.sparse_linear.default] = _opened_linear
