"""Something that all the examples show, and that the op may rely on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opcheck.case import Call
from opcheck.domain import Param


@dataclass(frozen=True, eq=False)
class Property:
    """A spec keeps it in every call. `Spec.without` gives the spec whose calls may break it."""

    subject: str  # such as "ends"
    predicate: str  # such as "sorted", or "not broadcast"
    params: Mapping[str, Param] = field(repr=False)  # by path; they take the place of the spec's own
    witnesses: Sequence[Call] = field(default=(), repr=False)  # a few plain calls that break it

    @property
    def phrase(self) -> str:
        return f"{self.subject} being {self.predicate}".replace(" being not ", " not being ")

    @property
    def negation(self) -> str:
        return f"{self.subject} is not {self.predicate}".replace(" not not ", " ")
