"""Saved cases: versioned JSON that holds numbers and names only, and is checked as it is read."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opcheck.case.call import Call, Case, Input
from opcheck.case.dense import Dense, dtype_name
from opcheck.case.layout import Layout
from opcheck.case.sparse import FORMATS, Sparse
from opcheck.errors import UsageError
from opcheck.tensors import widen

VERSION = 1
MAX_FILE_BYTES = 32 * 2**20
MAX_ELEMENTS = 2**24  # of one tensor's buffer, and of any one size

DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


@dataclass(frozen=True)
class Address:
    """Where a spec is: in a file, in a module, or built in."""

    name: str
    module: str | None = None
    file: str | None = None
    project_file: str | None = None  # `file` relative to the project, which holds on other machines


@dataclass(frozen=True)
class SavedCase:
    op: str
    spec: Address
    device: str
    case: Case
    message: str = ""


def dumps(saved: SavedCase) -> str:
    case = saved.case
    calls = [
        {"sizes": dict(call.sizes), "inputs": {name: _encode(value) for name, value in call.inputs.items()}}
        for call in case.calls
    ]
    document = {
        "version": VERSION,
        "op": saved.op,
        "check": case.check,
        "message": saved.message,
        "spec": {key: value for key, value in asdict(saved.spec).items() if value},
        "device": saved.device,
        "options": dict(case.options),
        "calls": calls,
    }
    fields = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def load(path: Path) -> SavedCase:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the case {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit for a case, {MAX_FILE_BYTES // 2**20} MiB")
    try:
        return _saved_case(json.loads(data))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not a whole JSON case: {error}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except KeyError as error:
        raise UsageError(f"{path} is not a valid case: {error} is missing or unknown") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RuntimeError) as error:
        raise UsageError(f"{path} is not a valid case: {error}") from None


def _saved_case(document: dict[str, Any]) -> SavedCase:
    version = _typed(_typed(document, dict)["version"], int)
    if version != VERSION:
        advice = "; upgrade opcheck" if version > VERSION else ""
        raise UsageError(f"the case has format version {version}, and this opcheck reads version {VERSION}{advice}")
    calls = tuple(
        Call(
            {name: None if size is None else _count(size) for name, size in call["sizes"].items()},
            {name: _decode(value) for name, value in call["inputs"].items()},
        )
        for call in document["calls"]
    )
    if not calls:
        raise ValueError("it has no call")
    options = {key: _typed(value, str, int, bool) for key, value in document.get("options", {}).items()}
    address = Address(**{key: _typed(value, str) for key, value in document["spec"].items()})
    op, check, device = (_typed(document[key], str) for key in ("op", "check", "device"))
    return SavedCase(op, address, device, Case(check, calls, options), _typed(document.get("message", ""), str))


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"expected {' or '.join(kind.__name__ for kind in types)}, found {str(value)[:40]!r}")
    return value


def _count(value: Any) -> int:
    if _typed(value, int) < 0:
        raise ValueError(f"{value} is negative")
    if value > MAX_ELEMENTS:
        raise UsageError(f"{value:,} elements are past the limit for a case, {MAX_ELEMENTS:,}")
    return value


def _shape(sizes: Any) -> tuple[int, ...]:
    shape = tuple(_count(size) for size in _typed(sizes, list))
    _count(math.prod(max(size, 1) for size in shape))
    return shape


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _encode(value: Input) -> Any:
    if isinstance(value, Dense):
        # Values are spelled out because a seeded recipe could give other numbers in another torch.
        flat = widen(value.tensor()).flatten()
        numbers = (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).tolist()
        return {
            "type": "dense",
            "dtype": dtype_name(value.dtype),
            "shape": value.shape,
            "layout": _encode_layout(value.layout),
            "values": [_number(number) for number in numbers],
        }
    if isinstance(value, Sparse):
        return {
            "type": "sparse",
            "format": value.format,
            "shape": value.shape,
            "dense_dims": value.dense_dims,
            "blocksize": value.blocksize,
            "coalesced": value.coalesced,
            "index_dtype": dtype_name(value.index_dtype),
            "index_layout": _encode_layout(value.index_layout),
            "entries": value.entries,
            "values": _encode(value.values),
        }
    if isinstance(value, torch.dtype):
        return {"type": "dtype", "value": dtype_name(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if isinstance(value, tuple):
        return {"type": "tuple", "value": [_encode(item) for item in value]}
    return [_encode(item) for item in value] if isinstance(value, list) else value


def _encode_layout(layout: Layout) -> dict[str, Any]:
    return {key: value for key, value in asdict(layout).items() if value}


def _decode(value: Any) -> Input:
    if not isinstance(value, dict):
        return [_decode(item) for item in value] if isinstance(value, list) else value
    match value["type"]:
        case "dense":
            return _dense(value)
        case "sparse":
            return _sparse(value)
        case "dtype":
            return DTYPES[value["value"]]
        case "float":
            return float(value["value"])
        case "tuple":
            return tuple(_decode(item) for item in value["value"])
    raise KeyError(value["type"])


def _layout(fields: dict[str, Any], shape: tuple[int, ...]) -> Layout:
    layout = Layout(
        **{  # type: ignore[arg-type]
            key: _count(value) if key in ("pad", "offset") else tuple(_typed(item, int) for item in value)
            for key, value in fields.items()
        }
    )
    dims = layout.order + layout.stepped + layout.expanded
    if any(not -len(shape) <= dim < 0 for dim in dims) or sorted(layout.order) != list(range(-len(layout.order), 0)):
        raise ValueError(f"the layout {fields} does not fit the shape {list(shape)}")
    strides = layout.strides(shape)
    _count(layout.offset + sum(max(size - 1, 0) * _count(stride) for size, stride in zip(shape, strides, strict=True)))
    return layout


def _dense(fields: dict[str, Any]) -> Dense:
    shape, dtype = _shape(fields["shape"]), DTYPES[fields["dtype"]]
    layout = _layout(fields.get("layout", {}), shape)
    if dtype.is_floating_point or dtype.is_complex:
        values = torch.tensor([float(number) for number in fields["values"]], dtype=torch.float64)
        values = torch.view_as_complex(values.view(-1, 2)) if dtype.is_complex else values
    else:
        values = torch.tensor([_typed(number, int, bool) for number in fields["values"]], dtype=dtype)
    if values.numel() != math.prod(shape):
        raise ValueError(f"a tensor of shape {list(shape)} has {values.numel()} values")
    return replace(Dense.of(values.to(dtype).view(shape)), layout=layout)


def _sparse(fields: dict[str, Any]) -> Sparse:
    shape = _shape(fields["shape"])
    entries = tuple(tuple(_typed(index, int) for index in entry) for entry in fields["entries"])
    if fields["format"] not in FORMATS or _count(fields["dense_dims"]) > len(shape):
        raise ValueError(f"there is no {fields['format']!r} tensor with {fields['dense_dims']} dense dimensions")
    tensor = Sparse(
        fields["format"],
        shape,
        entries,
        _dense(fields["values"]),
        fields["dense_dims"],
        _shape(fields["blocksize"]),
        _typed(fields["coalesced"], bool),
        DTYPES[fields["index_dtype"]],
        _layout(fields["index_layout"], (len(shape) - fields["dense_dims"], len(entries))),
    )
    if problem := tensor.problem():
        raise ValueError(problem)
    return tensor
