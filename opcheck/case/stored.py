"""Versions 1 and 2 of a saved case's JSON, as models that validate it and turn it into a case."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr

from opcheck.case.call import Call, Case, Input
from opcheck.case.dense import Dense, dtype_name
from opcheck.case.layout import Layout
from opcheck.case.sparse import FORMATS, Sparse
from opcheck.case.values import KINDS, PATTERNS, Fill
from opcheck.errors import require_known

MAX_ELEMENTS = 2**24  # of one tensor's buffer, and of any one size; a small file must not ask for all memory

_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _within_limit(count: int) -> int:
    if count > MAX_ELEMENTS:
        raise ValueError(f"{count:,} elements are past the limit for a case, {MAX_ELEMENTS:,}")
    return count


def _shape_within_limit(shape: tuple[int, ...]) -> tuple[int, ...]:
    _within_limit(math.prod(max(size, 1) for size in shape))
    return shape


def _known_dtype(name: str) -> str:
    if name not in _DTYPES:
        raise ValueError(f"the dtype {name!r} is missing or unknown in torch {torch.__version__}")
    return name


def _known_format(name: str) -> str:
    return require_known("sparse format", name, FORMATS)[0]


Count = Annotated[StrictInt, Field(ge=0), AfterValidator(_within_limit)]
Shape = Annotated[tuple[Count, ...], AfterValidator(_shape_within_limit)]
DType = Annotated[StrictStr, AfterValidator(_known_dtype)]


class StoredLayout(BaseModel):
    model_config = ConfigDict(extra="forbid")

    order: tuple[StrictInt, ...] = ()
    pad: Count = 0
    stepped: tuple[StrictInt, ...] = ()
    expanded: tuple[StrictInt, ...] = ()
    offset: Count = 0
    exact: tuple[Count, ...] | None = None

    def layout(self, shape: tuple[int, ...]) -> Layout:
        layout = Layout(**dict(self))
        dims_exist = all(-len(shape) <= dim < 0 for dim in self.order + self.stepped + self.expanded)
        is_permutation = sorted(self.order) == list(range(-len(self.order), 0))
        if not (dims_exist and is_permutation and len(layout.strides(shape)) == len(shape)):
            raise ValueError(
                f"the layout {self.model_dump(exclude_defaults=True)} does not fit the shape {list(shape)}"
            )
        _within_limit(self.offset + sum(max(size - 1, 0) * step for size, step in zip(shape, layout.strides(shape))))
        return layout


class StoredRecipe(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: StrictStr
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)]
    low: StrictInt | float | None = None
    high: StrictInt | float | None = None
    pattern: StrictStr | None = None
    sentinel: StrictInt | None = None

    def fill(self) -> Fill:
        require_known("kind of values", self.kind, KINDS)
        require_known("pattern", self.pattern or (), PATTERNS)
        return Fill(**dict(self), is_saved=True)


class StoredDense(BaseModel):
    dtype: DType
    shape: Shape
    layout: StoredLayout = StoredLayout()
    # Numbers, with "inf", "-inf" and "nan" as text and each complex one as two. Or else a recipe.
    values: list[Any] | dict[str, Any]

    def decoded(self) -> Dense:
        dtype, layout = _DTYPES[self.dtype], self.layout.layout(self.shape)
        if isinstance(self.values, dict):
            tensor = Dense(self.shape, dtype, StoredRecipe.model_validate(self.values).fill(), layout)
            tensor.tensor()  # a pattern that does not suit the shape fails now, as the file's fault
            return tensor
        if dtype.is_floating_point or dtype.is_complex:
            values = torch.tensor([float(number) for number in self.values], dtype=torch.float64)
            if dtype.is_complex:
                values = torch.view_as_complex(values.view(-1, 2))
        elif all(isinstance(number, int) for number in self.values):
            values = torch.tensor(self.values, dtype=dtype)
        else:
            raise ValueError(f"a tensor of {self.dtype} has values that are not whole numbers")
        if values.numel() != math.prod(self.shape):
            raise ValueError(f"a tensor of shape {list(self.shape)} has {values.numel()} values")
        return replace(Dense.of(values.to(dtype).view(self.shape)), layout=layout)


class StoredSparse(BaseModel):
    format: Annotated[StrictStr, AfterValidator(_known_format)]
    shape: Shape
    dense_dims: Count
    blocksize: Shape
    coalesced: StrictBool
    index_dtype: DType
    index_layout: StoredLayout
    entries: tuple[tuple[StrictInt, ...], ...]
    values: StoredDense

    def decoded(self) -> Sparse:
        sparse_dims = len(self.shape) - self.dense_dims
        if sparse_dims < 0:
            raise ValueError(f"a tensor of shape {list(self.shape)} cannot have {self.dense_dims} dense dimensions")
        tensor = Sparse(
            format=self.format,
            shape=self.shape,
            entries=self.entries,
            values=self.values.decoded(),
            dense_dims=self.dense_dims,
            blocksize=self.blocksize,
            coalesced=self.coalesced,
            index_dtype=_DTYPES[self.index_dtype],
            index_layout=self.index_layout.layout((sparse_dims, len(self.entries))),
        )
        if problem := tensor.problem():
            raise ValueError(problem)
        return tensor


class StoredDType(BaseModel):
    value: DType

    def decoded(self) -> torch.dtype:
        return _DTYPES[self.value]


class StoredFloat(BaseModel):
    value: Literal["inf", "-inf", "nan"]

    def decoded(self) -> float:
        return float(self.value)


class StoredTuple(BaseModel):
    value: list[Any]

    def decoded(self) -> tuple[Input, ...]:
        return tuple(map(_decoded, self.value))


# What JSON has no type for is an object with one of these as its "type".
_TYPES: dict[str, type[StoredDense | StoredSparse | StoredDType | StoredFloat | StoredTuple]] = {
    "dense": StoredDense,
    "sparse": StoredSparse,
    "dtype": StoredDType,
    "float": StoredFloat,
    "tuple": StoredTuple,
}


def _decoded(value: Any) -> Input:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if isinstance(value, dict):
        [name] = require_known("type", str(value.get("type")), _TYPES)
        return _TYPES[name].model_validate(value).decoded()
    return value


class StoredCall(BaseModel):
    sizes: dict[str, Count | None]
    inputs: dict[str, Annotated[Any, AfterValidator(_decoded)]]


class StoredAddress(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: StrictStr
    module: StrictStr | None = None
    file: StrictStr | None = None
    project_file: StrictStr | None = None


class StoredCase(BaseModel):
    version: StrictInt
    op: StrictStr
    check: StrictStr
    message: StrictStr = ""
    spec: StoredAddress
    device: StrictStr
    options: dict[str, StrictStr | StrictBool | StrictInt] = {}
    calls: Annotated[list[StoredCall], Field(min_length=1)]

    def case(self) -> Case:
        return Case(self.check, tuple(Call(call.sizes, call.inputs) for call in self.calls), self.options)
