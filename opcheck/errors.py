"""The exceptions that users see."""

import difflib
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """The call, the spec or a file is wrong, so there is no verdict on the op."""


class WrongExample(UsageError):
    """The op or the reference does not take the example."""


class ConformanceError(AssertionError):
    """The op has findings. The message is the readable report."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search. It carries what was found until then."""

    def __init__(self, report: Any) -> None:
        super().__init__(str(report))
        self.report = report


def unknown(what: str, name: object, valid: Iterable[str]) -> UsageError:
    """An error for a misspelt name, which suggests the nearest valid one."""
    valid = list(valid)
    nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.5)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Choose from: {', '.join(valid)}." if valid else ""
    return UsageError(f"unknown {what} {name!r}.{suggestion}{choices}")


def require_type(name: str, value: object, kind: Any, description: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be {description}, not {value!r}")


def require_known(what: str, names: Iterable[str], valid: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(names, Iterable):
        raise UsageError(f"expected a list of {what} names, not {names!r}")
    names, valid = (names,) if isinstance(names, str) else tuple(names), list(valid)
    for name in names:
        if name not in valid:
            raise unknown(what, name, valid)
    return names
