"""Saved cases: versioned JSON that holds numbers and names only, which `stored.py` validates."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from opcheck.case.call import Call, Case, Input
from opcheck.case.dense import Dense, dtype_name
from opcheck.case.layout import Layout
from opcheck.case.sparse import Sparse
from opcheck.errors import UsageError
from opcheck.support.tensors import widen

VERSION = 2  # it adds recipes, and a case without one is written as version 1
MAX_FILE_BYTES = 32 * 2**20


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
        "version": VERSION if any(map(_has_a_recipe, case.calls)) else 1,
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
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a whole JSON case: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and not 1 <= version <= VERSION:
        advice = "; upgrade opcheck" if version > VERSION else ""
        raise UsageError(f"{path} has format version {version}, and this opcheck reads up to version {VERSION}{advice}")
    return _validated(document, path)


def _validated(document: Any, path: Path) -> SavedCase:
    # Imported here, since most runs read no case and pydantic takes a tenth of a second.
    from pydantic import ValidationError

    from opcheck.case.stored import StoredCase

    try:
        stored = StoredCase.model_validate(document)
        return SavedCase(stored.op, Address(**dict(stored.spec)), stored.device, stored.case(), stored.message)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"][:8])) or "the top level"
        cause = f"at {place}: {problem['msg'].removeprefix('Value error, ')}"
    except (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError) as error:  # from making its tensors
        cause = str(error)
    raise UsageError(f"{path} is not a valid case: {cause}")


def spec_file(case: Path) -> Path:
    """Where the spec of a saved case is, if it was inferred."""
    return case.with_name(f"{case.stem}-spec.py")


def check_file(case: Path) -> Path:
    """Where the check of a saved case is defined again, if it is a user's."""
    return case.with_name(f"{case.stem}-check.py")


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _encode(value: Input) -> Any:
    if isinstance(value, Dense):
        return {
            "type": "dense",
            "dtype": dtype_name(value.dtype),
            "shape": value.shape,
            "layout": _encode_layout(value.layout),
            "values": _encode_values(value),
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


def _has_a_recipe(call: Call) -> bool:
    return any(isinstance(tensor, Dense) and tensor.recipe for tensor in call.tensors.values())


def _encode_values(tensor: Dense) -> Any:
    """They are spelled out where they can be, because a seeded recipe could give other numbers in another torch."""
    if tensor.recipe:
        return {key: value for key, value in asdict(tensor.recipe).items() if value is not None and key != "is_saved"}
    flat = widen(tensor.tensor()).flatten()
    numbers = (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).tolist()
    return [_number(number) for number in numbers]


def _encode_layout(layout: Layout) -> dict[str, Any]:
    return {key: value for key, value in asdict(layout).items() if value}
