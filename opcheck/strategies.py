"""Hypothesis strategies for awkward tensors, for use in any `@given` test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from opcheck.case import FORMATS, LAYOUTS, Call
from opcheck.case.values import FINITE
from opcheck.domain import Dim, Size, SparseTensor, Tensor, as_dtypes, batch
from opcheck.errors import UsageError
from opcheck.inputs.calls import calls, size_values
from opcheck.inputs.layouts import layouts
from opcheck.model.spec import Spec

__all__ = ["arguments", "calls", "layouts", "shapes", "sizes", "sparse_tensors", "tensors", "two_four_tensors"]

Shapes = Sequence[Dim] | st.SearchStrategy[tuple[int, ...]] | None
DTypes = torch.dtype | Sequence[torch.dtype]


def sizes(*, min: int = 0, max: int | None = 300, multiple_of: int = 1) -> st.SearchStrategy[int]:
    """Sizes 0 and 1, small ones, and those around the edges of tiles."""
    return size_values(Size("size", min=min, max=max, multiple_of=multiple_of))  # type: ignore[return-value]


def shapes(*, min_dims: int = 0, max_dims: int = 4, min_size: int = 0) -> st.SearchStrategy[tuple[int, ...]]:
    """Shapes of `sizes`, small enough to test with."""
    if not 0 <= min_dims <= max_dims:
        raise UsageError(f"expected 0 <= min_dims <= max_dims, not {min_dims} and {max_dims}")
    dims = (*batch(max_dims - min_dims, min=min_size), *(Size(f"dim{i}", min=min_size) for i in range(min_dims)))
    return calls(Spec(_identity, args={"x": Tensor(*dims)})).map(lambda call: call.tensors["x"].shape)


def tensors(
    shape: Shapes = None,
    *,
    dtype: DTypes = torch.float32,
    layouts: Sequence[str] = LAYOUTS,
    values: Sequence[str] = FINITE,
    device: str = "cpu",
    **options: Any,
) -> st.SearchStrategy[torch.Tensor]:
    """Strided tensors in every layout. Other keywords are those of `opcheck.Tensor`."""
    shape = shapes() if shape is None else shape
    return _one_tensor(Tensor, shape, dtype, device, layouts=layouts, values=values, **options)


def two_four_tensors(
    shape: Shapes = None, *, dtype: DTypes = torch.float16, **options: Any
) -> st.SearchStrategy[torch.Tensor]:
    """Dense matrices with at most two non-zeros in each four of a row. Keywords are those of `tensors`."""
    shape = (Size("rows"), Size("columns", multiple_of=4)) if shape is None else shape
    return tensors(shape, dtype=dtype, pattern="two_four", **options)


def sparse_tensors(
    shape: Shapes = None,
    *,
    formats: Sequence[str] = tuple(FORMATS),
    dtype: DTypes = torch.float32,
    values: Sequence[str] = FINITE,
    device: str = "cpu",
    **options: Any,
) -> st.SearchStrategy[torch.Tensor]:
    """Valid COO, CSR, CSC, BSR and BSC tensors. Other keywords are those of `opcheck.SparseTensor`."""
    shape = (*batch(min=1), Size("rows"), Size("columns")) if shape is None else shape
    return _one_tensor(SparseTensor, shape, dtype, device, formats=formats, values=values, **options)


def arguments(spec: Spec, *, device: str = "cpu") -> st.SearchStrategy[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The args and kwargs of calls of a spec's op, with related sizes and a layout for each tensor."""
    return calls(spec).map(lambda call: spec.arguments(spec.inputs(call, device)))


def _identity(x: torch.Tensor) -> torch.Tensor:
    return x


def _one_tensor(
    kind: type[Tensor], shape: Shapes, dtype: DTypes, device: str, **options: Any
) -> st.SearchStrategy[torch.Tensor]:
    def build(call: Call) -> torch.Tensor:
        return call.tensors["x"].build(device)

    def of_shape(dims: Any) -> st.SearchStrategy[torch.Tensor]:
        return calls(Spec(_identity, args={"x": kind(*dims, **options)}, dtypes=as_dtypes(dtype))).map(build)

    if isinstance(shape, st.SearchStrategy):
        of_shape(())  # wrong options fail now, and not in the middle of a test
        return shape.flatmap(of_shape)
    return of_shape(shape)
