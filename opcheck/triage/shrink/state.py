"""The smallest failing case so far, and the cases that have been tried."""

from __future__ import annotations

from collections.abc import Callable

from opcheck.case import Case, Dense, Sparse
from opcheck.checks.base import Check
from opcheck.model.spec import Spec


class OutOfAttempts(Exception):
    """Raised by a predicate to end shrinking with the smallest case so far."""


class Shrinking:
    def __init__(self, spec: Spec, check: Check, case: Case, fails: Callable[[Case], bool]) -> None:
        self.spec, self.check, self.case, self._fails = spec, check, case, fails
        self._tried = {_key(case)}

    def attempt(self, case: Case) -> bool:
        """Take a simpler case if it fails too. No case is run twice, and none is gone back to."""
        key = _key(case)
        if key in self._tried:
            return key == _key(self.case)
        self._tried.add(key)
        if not self._fails(case):
            return False
        self.case = case
        return True


def _key(case: Case) -> int:
    """A hash and not the case, so that thousands of attempts do not keep their tensors."""
    parts: list[object] = [*case.options.items()]
    for call in case.calls:
        parts += call.sizes.items()
        parts += [value if isinstance(value, Dense | Sparse) else repr(value) for value in call.inputs.values()]
    return hash(tuple(parts))
