"""What a run has reached: kinds of input, lines of the op's own Python, and variants of its kernels."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from opcheck.case import Call
from opcheck.case.dense import dtype_name
from opcheck.support.text import counted

MOST_NAMED = 3  # variants of one kernel, in a summary


class Line(NamedTuple):
    file: str
    function: str
    number: int


class Launch(NamedTuple):
    kernel: str
    variant: str  # what it is compiled for, such as "BLOCK=128, num_warps=4"


@dataclass
class Paths:
    """The code that some calls have run, and the code that is known to exist beside it."""

    lines_run: set[Line] = field(default_factory=set)
    lines_seen: set[Line] = field(default_factory=set)
    variants_run: set[Launch] = field(default_factory=set)
    variants_seen: set[Launch] = field(default_factory=set)

    def merge(self, other: Paths) -> None:
        self.lines_run |= other.lines_run
        self.lines_seen |= other.lines_seen
        self.variants_run |= other.variants_run
        self.variants_seen |= other.variants_seen

    @property
    def lines_missed(self) -> list[Line]:
        return sorted(self.lines_seen - self.lines_run)

    @property
    def variants_missed(self) -> list[Launch]:
        return sorted(self.variants_seen - self.variants_run)


@dataclass
class Coverage(Paths):
    """Of the calls inside the domain."""

    layouts: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[str] = field(default_factory=Counter)
    sizes: dict[str, set[int]] = field(default_factory=dict)

    def add(self, call: Call) -> None:
        tensors = call.tensors.values()
        self.layouts.update(list(dict.fromkeys(trait for tensor in tensors for trait in tensor.traits)))
        self.dtypes.update(list(dict.fromkeys(dtype_name(tensor.dtype) for tensor in tensors)))
        for name, size in call.sizes.items():
            if size is not None:
                self.sizes.setdefault(name, set()).add(size)

    @property
    def left_out(self) -> list[str]:
        variants = f"{len(self.variants_missed)} of {counted(len(self.variants_seen), 'kernel variant')}"
        lines = f"{counted(len(self.lines_missed), 'line')} of the op"
        return [variants] * bool(self.variants_missed) + [lines] * bool(self.lines_missed)

    def describe_paths(self) -> list[str]:
        """A line for each kernel, and one for each function that has not run in full."""
        described = []
        for kernel, group in itertools.groupby(sorted(self.variants_seen), key=lambda launch: launch.kernel):
            seen = list(group)
            missed = [launch.variant for launch in seen if launch not in self.variants_run]
            text = f"{kernel}: {len(seen) - len(missed)} of {counted(len(seen), 'variant')} ran"
            nearest = _nearest(missed, [launch.variant for launch in seen if launch in self.variants_run])
            named = "; ".join(nearest[:MOST_NAMED] + ["..."] * (len(nearest) > MOST_NAMED))
            described.append(f"{text}; none with {named}" if missed else text)
        for (file, function), lines in itertools.groupby(self.lines_missed, key=lambda line: line[:2]):
            described.append(f"{function}: never ran {file}:{_as_ranges([line.number for line in lines])}")
        return described

    def __str__(self) -> str:
        ran = f"{len(self.lines_seen & self.lines_run)} of {counted(len(self.lines_seen), 'line')} of the op ran"
        return "\n".join([ran, *self.describe_paths()])


def _as_ranges(numbers: list[int]) -> str:
    """Such as "3, 7-9"."""
    firsts, lasts = ([each for each in numbers if each + step not in numbers] for step in (-1, 1))
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))


def _nearest(missed: list[str], run: list[str]) -> list[str]:
    """Each variant by what tells it from the most similar one that ran, the shortest first."""
    known = [{*variant.split(", ")} for variant in run] or [set()]
    differences = (
        min(([c for c in each.split(", ") if c not in other] for other in known), key=len) for each in missed
    )
    return [*dict.fromkeys(", ".join(each) for each in sorted(differences, key=len))]
