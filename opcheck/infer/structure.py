"""What the values of one of the example's tensors show, as options of `Tensor`. Nothing is run here."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.relations import counting_up, rows_like
from opcheck.support.tensors import widen

Options = dict[str, Any]
UNLIKELY = 0.01  # structure that random values have less often than this is taken to be meant
MOST_ELEMENTS = 2**22  # that are looked at
MOST_COLUMNS = 8  # of a tensor whose columns may each have a role
FEWEST_ROWS = 4  # from which such roles can be told


@dataclass(frozen=True)
class Pattern:
    phrase: str  # completes "x is" or "x has"
    options: Options
    by_chance: bool = False  # random values would often have it too

    @property
    def name(self) -> object:
        """A name of `PATTERNS`, or a function."""
        return self.options["pattern"]


NO_REPEATS = Pattern("has no repeats", {"pattern": "all_unique"})


def some_rows(values: torch.Tensor) -> torch.Tensor:
    """Of a huge tensor, enough to show what all of it is like."""
    if values.numel() <= MOST_ELEMENTS:
        return values
    rows = values.reshape(-1, values.shape[-1])
    return rows[:: math.ceil(values.numel() / MOST_ELEMENTS)]


def float_patterns(values: torch.Tensor) -> Iterator[Pattern]:
    """The most telling first."""
    values = widen(values)
    if not values.dim() or values.shape[-1] < 2 or values.is_complex() or _is_constant(values):
        return
    width = values.shape[-1]
    if values.dim() > 1 and width == values.shape[-2] and values.isfinite().all():
        if torch.allclose(values, values.mT, rtol=1e-3):
            yield Pattern("is symmetric", {"pattern": "positive_definite"})
        for name, part in (("lower", torch.tril), ("upper", torch.triu)):
            if torch.equal(part(values), values):
                yield Pattern("is triangular", {"pattern": name})
    if width % 4 == 0 and ((values != 0).unflatten(-1, (-1, 4)).sum(-1) <= 2).all():
        yield Pattern("has a 2:4 pattern", {"pattern": "two_four"})
    if width % 2 == 0 and torch.equal(*values.chunk(2, -1)):
        yield Pattern("has two equal halves", {"pattern": "repeated_halves"})
    if width % 2 == 0 and torch.equal(values[..., ::2], values[..., 1::2]):
        yield Pattern("has equal pairs", {"pattern": "repeated_pairs"})
    for name, totals in (
        ("probabilities", values.sum(-1) if values.min() >= 0 else None),
        ("log_probabilities", values.exp().sum(-1)),
        ("unit_rows", values.norm(dim=-1)),
    ):
        if totals is not None and ((totals - 1).abs() < 0.03).all():  # which is a few roundings of bfloat16
            yield Pattern("has normalised rows", {"pattern": name})
    if pattern := _columns_with_roles(values):
        yield pattern
    if (values.diff() >= 0).all() and _chance_of_order(values) < 0.05:
        yield Pattern("is sorted", {"pattern": "sorted"})
    if values.isfinite().all() and torch.equal(values, values.round()):
        yield Pattern("has whole numbers", {"pattern": "whole"})


def _columns_with_roles(values: torch.Tensor) -> Pattern | None:
    """Some columns hold whole numbers and others do not, or one stays below another, as a box's corners do."""
    rows = values.reshape(-1, values.shape[-1])
    if rows.shape[1] > MOST_COLUMNS or not rows.isfinite().all() or values.dim() < 2:
        return None
    is_whole = (rows == rows.round()) & (rows.abs() < 2**24)  # past that, every float32 is
    whole = is_whole.all(0).nonzero().flatten().tolist()
    ordered_pairs = int((rows[:, :, None] < rows[:, None, :]).all(0).sum())
    pairs = rows.shape[1] * (rows.shape[1] - 1)
    is_ordered = (
        len(rows) >= FEWEST_ROWS and ordered_pairs and pairs * 0.5 ** (len(rows) * min(ordered_pairs, 2)) < 0.05
    )
    index_columns = whole if len(whole) < rows.shape[1] else []
    if not (index_columns or is_ordered):
        return None
    options: Options = {"pattern": functools.partial(rows_like, rows[:1024].clone(), tuple(index_columns))}
    if index_columns:
        options |= {"low": int(rows[:, index_columns].min()), "high": int(rows[:, index_columns].max())}
    return Pattern("has columns with roles", options)


def float_range(values: torch.Tensor) -> Options:
    """A range around the example's values that keeps their sign, if they have one."""
    values = widen(values)
    values = values[values.isfinite()]
    if values.is_complex() or not values.numel():
        return {}
    low, high = float(values.min()), float(values.max())
    if low == high:
        low, high = sorted((low / 2, high * 2))
    return {"low": _rounded(low, math.floor), "high": _rounded(high, math.ceil)}


def _rounded(value: float, direction: Any) -> float:
    """To two digits, for the report."""
    if not value:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return float(f"{direction(value / unit) * unit:.2g}") if unit else value


def integer_range(values: torch.Tensor) -> Options:
    """The example's own range. One negative value among others is padding, and no lower bound."""
    distinct = values.long().unique()
    least, most = int(distinct[0]), int(distinct[-1])
    if least < 0 <= most and distinct[1] >= 0 and (least < -1 or most > 1):
        return {"low": 0, "high": most, "sentinel": least}
    return {"low": least, "high": most}


def integer_patterns(values: torch.Tensor, sizes: Collection[int]) -> Iterator[Pattern]:
    """The most telling first. `sizes` are the example's."""
    values = values.long()
    if not values.dim() or not values.shape[-1]:
        return
    width, last, totals = values.shape[-1], int(values.flatten()[-1]), values.sum(-1).unique().tolist()
    is_rising = bool((values.diff() >= 0).all()) and width > 1 and not _is_constant(values)
    if is_rising and not values[..., 0].any():
        if torch.equal(values, torch.arange(width).expand_as(values)):
            yield Pattern("counts up from 0", {"pattern": counting_up})
        elif (values[..., -1] == last).all() and last in sizes:
            yield Pattern("has offsets", {"pattern": "offsets", "low": 0, "high": last})
        else:
            yield Pattern("rises from 0", {"pattern": "starts", "low": 0})
    if width > 1 and len(totals) == 1 and totals[0] in sizes and totals[0] != width and values.min() >= 0:
        yield Pattern("adds up to a size", {"pattern": "lengths", "low": 0, "high": totals[0]})
    if is_rising:
        yield Pattern("is sorted", {"pattern": "sorted"}, _chance_of_order(values) > UNLIKELY)
    choices = min((size for size in sizes if size > values.max()), default=int(values.max() - values.min()) + 1)
    present = values[values >= 0]  # padding may repeat
    # The chances are those of the birthday problem.
    if 1 < present.numel() == present.unique().numel():
        chance = math.exp(-present.numel() * (present.numel() - 1) / 2 / choices)
        yield replace(NO_REPEATS, by_chance=chance > UNLIKELY)
    if values.dim() > 1 and width > 1 and (values.sort(-1).values.diff() > 0).all():
        chance = math.exp(-values.numel() * (width - 1) / 2 / choices)
        yield Pattern("has no repeats in a row", {"pattern": "unique"}, chance > UNLIKELY)


def _chance_of_order(values: torch.Tensor) -> float:
    rows = values.numel() // values.shape[-1]
    return math.exp(-rows * math.lgamma(values.shape[-1] + 1))


def _is_constant(values: torch.Tensor) -> bool:
    return not values.numel() or bool((values == values.flatten()[0]).all())
