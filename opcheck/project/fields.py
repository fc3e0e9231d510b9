"""Validating what users write in a table, a marker or an option. Each reader returns the value to use."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from opcheck.errors import UsageError, require_known, unknown

Reader = Callable[[str, Any], Any]  # takes the key, for its error message, and the value


def read(table: Any, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """A table's values by Python name. Keys may be spelt with dashes or with underscores."""
    if not isinstance(table, Mapping):
        raise UsageError(f"expected a table, not {table!r}")
    found = {}
    for key, value in table.items():
        if (reader := readers.get(key.replace("_", "-"))) is None:
            raise unknown("key", key, readers)
        if (name := key.replace("-", "_")) in found:
            raise UsageError(f"{key} is set twice")
        found[name] = reader(key, value)
    return found


def _require(holds: bool, key: str, wanted: str, value: Any) -> Any:
    if not holds:
        raise UsageError(f"{key} must be {wanted}, not {value!r}")
    return value


def flag(key: str, value: Any) -> bool:
    return _require(isinstance(value, bool), key, "true or false", value)


def text(key: str, value: Any) -> str:
    return _require(isinstance(value, str) and bool(value.strip()), key, "a string that is not empty", value)


def positive(key: str, value: Any) -> float:
    return _require(type(value) in (int, float) and 0 < value < math.inf, key, "a positive number", value)


def whole(least: int) -> Reader:
    wanted = f"a whole number of at least {least}"
    return lambda key, value: _require(type(value) is int and value >= least, key, wanted, value)


def one_of(*choices: str) -> Reader:
    return lambda key, value: require_known(key, text(key, value), choices)[0]


def several(reader: Reader, least: int = 0) -> Reader:
    """A list, or one item alone."""

    def read_all(key: str, value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        _require(len(items) >= least, key, "a list that is not empty", value)
        return tuple(dict.fromkeys(reader(key, item) for item in items))

    return read_all


def check(key: str, value: Any) -> str:
    from opcheck.checks import CHECKS

    return require_known("check", text(key, value), CHECKS)[0]


def isolation(key: str, value: Any) -> str:
    from opcheck.isolation.choice import ISOLATIONS

    return one_of(*ISOLATIONS)(key, value)


def device(key: str, value: Any) -> str:
    """The name of a device, which this machine need not have."""
    if text(key, value) in ("cpu", "cuda"):
        return value
    import torch

    try:
        return str(torch.device(value))
    except RuntimeError:
        raise unknown("device", value, ("cpu", "cuda", "cuda:1")) from None
