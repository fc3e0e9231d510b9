"""Views, copies and conversions of the subclass. A view shares the packed tensors and changes only the wrapper."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from impl import compat
from impl.semi_structured import ops
from impl.semi_structured.backends import BACKENDS
from impl.semi_structured.format import check_dtype
from impl.semi_structured.tensor import SemiStructuredTensor, register, to_sparse_semi_structured, unsupported

aten = torch.ops.aten
FUNCTIONS, HANDLERS = SemiStructuredTensor.FUNCTIONS, SemiStructuredTensor.HANDLERS


def _view(base: SemiStructuredTensor, shape: Sequence[int], strides: Sequence[int], flip: bool = False) -> Tensor:
    packed, _, backend = base.operands()
    arguments = (packed, backend, base.transposed != flip, base.dtype, shape, strides)
    if base.is_inference() == torch.is_inference_mode_enabled():
        return SemiStructuredTensor(*arguments)
    with torch.inference_mode(base.is_inference()):  # a view shares its base's version counter, or the lack of one
        return SemiStructuredTensor(*arguments)


def _repeated(base: SemiStructuredTensor, shape: Sequence[int], operation: str) -> Tensor:
    """A view with other batch dimensions."""
    if tuple(shape[-2:]) != base.shape[-2:]:
        raise unsupported(f"{operation} from shape {tuple(base.shape)} to {tuple(shape)}, which changes the matrix,")
    return _view(base, shape, (0,) * (len(shape) - 2) + base.stride()[-2:])


def _wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


@register(HANDLERS, aten.detach.default, aten.alias.default)
def _alias(self: SemiStructuredTensor) -> Tensor:
    return _view(self, self.shape, self.stride())


@register(HANDLERS, aten.permute.default)
def _permute(self: SemiStructuredTensor, dims: Sequence[int]) -> Tensor:
    rank = self.dim()
    order = [_wrap_dim(dim, rank) for dim in dims]
    if sorted(order) != list(range(rank)):
        raise RuntimeError(f"permute needs each of the {rank} dimensions once, got {tuple(dims)}")
    if min(order[-2:]) < rank - 2:
        raise unsupported("moving a batch dimension into the matrix")
    shape, strides = [self.shape[dim] for dim in order], [self.stride(dim) for dim in order]
    return _view(self, shape, strides, flip=order[-1] != rank - 1)


@register(HANDLERS, aten.transpose.int)
def _transpose(self: SemiStructuredTensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(self.dim()))
    dim0, dim1 = _wrap_dim(dim0, self.dim()), _wrap_dim(dim1, self.dim())
    order[dim0], order[dim1] = dim1, dim0
    return _permute(self, order)


@register(HANDLERS, aten.t.default)
def _t(self: SemiStructuredTensor) -> Tensor:
    if self.dim() != 2:
        raise RuntimeError(f"t() expects a matrix, got shape {tuple(self.shape)}")
    return _view(self, self.shape[::-1], self.stride()[::-1], flip=True)


@register(HANDLERS, aten.expand.default)
def _expand(self: SemiStructuredTensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    added = len(size) - self.dim()
    kept = [old if new == -1 else new for old, new in zip(self.shape, size[added:])]
    if (
        added < 0
        or any(new < 0 for new in size[:added])
        or any(old not in (new, 1) for old, new in zip(self.shape, kept))
    ):
        raise RuntimeError(f"a 2:4 tensor of shape {tuple(self.shape)} cannot be expanded to {tuple(size)}")
    return _repeated(self, [*size[:added], *kept], "expand")


@register(HANDLERS, aten.view.default, compat.UNSAFE_VIEW.default, aten.reshape.default, compat.RESHAPE_ALIAS.default)
def _reshape(self: SemiStructuredTensor, size: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    known = math.prod(length for length in size if length != -1)
    shape = [self.numel() // known if length == -1 and known else length for length in size]
    if math.prod(shape) != self.numel() or any(length < 0 for length in shape):
        raise RuntimeError(f"shape {tuple(size)} is invalid for a 2:4 tensor of shape {tuple(self.shape)}")
    return _repeated(self, shape, "reshape")


@register(HANDLERS, aten.unsqueeze.default)
def _unsqueeze(self: SemiStructuredTensor, dim: int) -> Tensor:
    shape = list(self.shape)
    shape.insert(_wrap_dim(dim, self.dim() + 1), 1)
    return _repeated(self, shape, "unsqueeze")


@register(HANDLERS, aten.select.int)
def _select(self: SemiStructuredTensor, dim: int, index: int) -> Tensor:
    dim, shape = _wrap_dim(dim, self.dim()), list(self.shape)
    if dim >= self.dim() - 2:
        raise unsupported("taking a row or a column (aten.select)")
    if not -shape[dim] <= index < shape[dim]:
        raise IndexError(f"index {index} is out of range for dimension {dim} of size {shape[dim]}")
    return _repeated(self, shape[:dim] + shape[dim + 1 :], "select")


@register(HANDLERS, aten.squeeze.dim)
def _squeeze(self: SemiStructuredTensor, dim: int) -> Tensor:
    return _select(self, dim, 0) if self.size(dim) == 1 else _alias(self)


@register(HANDLERS, compat.TO_DENSE.default)
def _unpack(self: SemiStructuredTensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> Tensor:
    dense = ops.unpack(*self.operands(), self.dtype).to(dtype or self.dtype)
    dense = dense.t() if self.transposed else dense
    return dense if self.dim() == 2 else dense.expand(self.shape).contiguous()


@register(FUNCTIONS, Tensor.to_dense)
@register(HANDLERS, aten.to_dense.default)
def _to_dense(self: SemiStructuredTensor, dtype: torch.dtype | None = None, *, masked_grad: bool = True) -> Tensor:
    return compat.TO_DENSE.default(self, dtype)  # torch's own method sees a strided layout and returns `self`


@register(HANDLERS, aten.clone.default)
def _clone(self: SemiStructuredTensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    return _copy_of(self, [tensor.clone() for tensor in self.packed()], self.dtype, memory_format)


@register(HANDLERS, compat.TO_COPY.default)
def _to_copy(
    self: SemiStructuredTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **hints: Any,
) -> Tensor:
    if layout not in (None, torch.strided):
        raise unsupported(f"conversion to {layout}")
    dtype = dtype or self.dtype
    check_dtype(dtype)
    return _copy_of(self, _converted(self, self.backend, device or self.device, dtype), dtype, memory_format)


def _copy_of(
    source: SemiStructuredTensor, packed: list[Tensor], dtype: torch.dtype, memory_format: torch.memory_format | None
) -> Tensor:
    strides = None if memory_format == torch.contiguous_format else source.stride()
    return SemiStructuredTensor(packed, source.backend, source.transposed, dtype, source.shape, strides)


def _converted(source: SemiStructuredTensor, backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    packed, shape, _ = source.operands()
    if BACKENDS[backend].INNER_TENSORS == BACKENDS[source.backend].INNER_TENSORS:  # they share a packed form
        if (device, dtype) == (source.device, source.dtype):
            return [tensor.clone() for tensor in packed]
        if converted := BACKENDS[backend].convert(packed, device, dtype):
            return converted
    return BACKENDS[backend].pack(ops.unpack(packed, shape, source.backend, source.dtype).to(device, dtype))


@register(HANDLERS, aten.copy_.default)
def _copy_into(self: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(self, SemiStructuredTensor):
        return self.copy_(_unpack(source), non_blocking)
    if self.dim() != 2:
        raise unsupported("copy_ into a batch that repeats one matrix")
    if source.dim() > 2 or any(new not in (old, 1) for old, new in zip(self.shape[::-1], source.shape[::-1])):
        raise RuntimeError(f"cannot copy shape {tuple(source.shape)} into a 2:4 tensor of shape {tuple(self.shape)}")

    is_sparse = isinstance(source, SemiStructuredTensor)
    if isinstance(source, SemiStructuredTensor) and (source.shape, source.transposed) == (self.shape, self.transposed):
        packed = _converted(source, self.backend, self.device, self.dtype)
    else:
        dense = (_unpack(source) if is_sparse else source).to(self.device, self.dtype).expand(self.shape)
        packed = to_sparse_semi_structured(dense.t() if self.transposed else dense, backend=self.backend).packed()
    for old, new in zip(self.packed(), packed):
        old.copy_(new)
        torch.autograd.graph.increment_version(old)  # autograd saved these, and does not see writes made from here
    return self


@register(FUNCTIONS, Tensor.share_memory_)
def _share_memory(self: SemiStructuredTensor) -> Tensor:
    """torch alone would read the wrapper's storage, which does not exist."""
    for tensor in self.packed():
        tensor.share_memory_()
    return self


@register(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(self: SemiStructuredTensor, other: Tensor) -> None:
    """torch alone would change the wrapper, and leave the old packed tensors in use."""
    if not isinstance(other, SemiStructuredTensor):
        raise RuntimeError("the .data of a 2:4 tensor must be a 2:4 tensor: use copy_, or to_sparse_semi_structured")
    packed, _, backend = other.operands()
    self.data = other
    for name in BACKENDS[self.backend].INNER_TENSORS:
        delattr(self, name)
    SemiStructuredTensor.__init__(self, packed, backend, other.transposed, other.dtype, other.shape)


def _new_dense(op: Any, self: SemiStructuredTensor, *args: Any, **kwargs: Any) -> Tensor:
    """`weight.new_zeros(...)` and its kin take only the dtype and the device."""
    return op(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)


for _op in (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full):
    HANDLERS[_op.default] = functools.partial(_new_dense, _op.default)
