"""The tensor subclass. It holds a packed matrix and only routes: to the ops, and to a table of aten handlers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from impl import compat
from impl.semi_structured.backends import BACKENDS, find_backend
from impl.semi_structured.format import check_pattern, check_weight


class SemiStructuredTensor(Tensor):
    """A 2:4 sparse matrix that stores only its packed values and metadata. Made by `to_sparse_semi_structured`.

    It reports the shape and strides that its dense twin would have. Dimensions before the last two repeat the
    one matrix, as `expand` does. If `transposed`, the groups of four run down the columns.
    """

    backend: str
    transposed: bool

    # Filled in by products.py, views.py and storage.py. A function may decline a call by returning NotImplemented.
    FUNCTIONS: ClassVar[dict[Callable, Callable]] = {}
    HANDLERS: ClassVar[dict[Any, Callable]] = {}
    OPENERS: ClassVar[dict[Any, Callable]] = {}  # what Dynamo traces in place of a function; see tracing.py

    @staticmethod
    def __new__(
        cls: type["SemiStructuredTensor"],
        packed: Sequence[Tensor],
        backend: str,
        transposed: bool,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> "SemiStructuredTensor":
        return compat.make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=packed[0].device)

    def __init__(
        self,
        packed: Sequence[Tensor],
        backend: str,
        transposed: bool,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        self.backend = backend
        self.transposed = transposed
        self._context = backend, transposed, dtype  # every call of a compiled graph asks for it, twice
        for name, tensor in zip(BACKENDS[backend].INNER_TENSORS, packed):
            setattr(self, name, tensor)

    def packed(self) -> list[Tensor]:
        return [getattr(self, name) for name in BACKENDS[self.backend].INNER_TENSORS]

    def operands(self) -> tuple[list[Tensor], list[int], str]:
        """The packed tensors, the shape of the matrix that was packed, and the back end: what the ops take.

        Code that Dynamo traces calls this and `packed` on the class, since it does not look inside a tensor's methods.
        """
        rows, columns = self.shape[-2:]
        return SemiStructuredTensor.packed(self), [columns, rows] if self.transposed else [rows, columns], self.backend

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, bool, torch.dtype]]:
        return list(BACKENDS[self.backend].INNER_TENSORS), self._context

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[str, bool, torch.dtype],
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> "SemiStructuredTensor":
        if compat.is_dynamo_loaded():  # it calls this when it first meets a weight
            from impl.semi_structured import tracing

            tracing.register(SemiStructuredTensor)
        packed = [inner[name] for name in BACKENDS[context[0]].INNER_TENSORS]
        return SemiStructuredTensor(packed, *context, outer_size, outer_stride)

    def _stable_hash_for_caching(self) -> str:
        """What a compiled graph may depend on, for torch's cache of them."""
        return f"{self!r} {self.stride()} {[(tensor.shape, tensor.dtype) for tensor in self.packed()]}"

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with compat.DisableTorchFunctionSubclass():
            if func in cls.FUNCTIONS:
                result = cls.FUNCTIONS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with compat.DisableTorchFunctionSubclass():
            if func in cls.HANDLERS:
                return cls.HANDLERS[func](*args, **kwargs)
            # Inference mode skips autograd, where composite ops are otherwise taken apart.
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise unsupported(str(func))
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"SemiStructuredTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"backend={self.backend!r}, transposed={self.transposed}, requires_grad={self.requires_grad})"
        )


def to_sparse_semi_structured(dense: Tensor, *, backend: str = "native", check: bool = True) -> SemiStructuredTensor:
    """Packs a 2:4 matrix on its own device. The result is detached, and `.to_dense()` gives the values back.

    `backend` is "native" (our kernels), "cusparselt", "float8" (our kernels, on values rounded to e4m3), or
    "float8_fast_accum" (the same, with less accurate sums).

    Checking the pattern reads one flag back from the device; with `check=False` nothing synchronizes, and a group
    with more than two non-zeros loses some.

    Examples:
        >>> weight = impl.to_sparse_semi_structured(torch.tensor([[0.0, -4.0, 0.0, 3.0]]))
        >>> torch.ones(1, 4) @ weight.t()
        tensor([[-1.]])
    """
    library = find_backend(backend)
    if isinstance(dense, SemiStructuredTensor):
        dense = dense.to_dense()
    check_weight(dense)
    dense = dense.detach()
    if check:
        check_pattern(dense)
    return SemiStructuredTensor(library.pack(dense), backend, False, dense.dtype, dense.shape)


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} is not supported on a 2:4 sparse tensor, which never turns dense by itself. "
        "Call .to_dense() first if a dense copy is what you want."
    )


def register(table: dict[Any, Callable], *keys: Any) -> Callable[[Callable], Callable]:
    def add(handler: Callable) -> Callable:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return add
