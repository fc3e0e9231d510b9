"""The table of what a tensor's values may show. It is generous: three sorted offsets are sorted."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.relations import counting_up, rows_like, sorted_along, tiled, within_the_unit_circle
from opcheck.support.tensors import widen

Options = dict[str, Any]

UNLIKELY = 0.05  # structure that random values have less often than this is taken to be meant
MOST_ELEMENTS = 2**22  # that are looked at
MOST_COLUMNS = 8  # of a tensor whose columns may each have a role
FEWEST_ROWS = 4  # from which such roles can be told
FEWEST_SAMPLES = 8  # from which `rand` can be told
RESTARTS = 1 / 12  # of the steps of a running sum, at most
MASKED = -1e4  # and below: what an additive mask holds


@dataclass(frozen=True)
class Pattern:
    predicate: str  # completes "x is"
    options: Options  # of a `Tensor` whose values have it
    sets_the_range: bool = False
    by_chance: bool = False  # random values would often have it too

    @property
    def name(self) -> object:
        """A name of `PATTERNS`, or a function."""
        return self.options["pattern"]


NO_REPEATS = Pattern("free of repeats", {"pattern": "all_unique"})


def shared(of_each_example: Iterable[Iterable[Pattern]]) -> list[Pattern]:
    """Those of the first example's patterns that all the others show too."""
    first, *others = map(list, of_each_example)
    return [each for each in first if all(each.predicate in (p.predicate for p in theirs) for theirs in others)]


def some_rows(values: torch.Tensor) -> torch.Tensor:
    """Of a huge tensor, enough to show what all of it is like."""
    if values.numel() <= MOST_ELEMENTS:
        return values
    rows = values.reshape(-1, values.shape[-1])
    return rows[:: math.ceil(values.numel() / MOST_ELEMENTS)]


def float_patterns(values: torch.Tensor) -> Iterator[Pattern]:
    """The most telling first."""
    given, values = values, widen(values)
    if values.is_complex() and values.numel() >= FEWEST_SAMPLES and values.abs().max() <= 1 + 1e-3:
        yield Pattern("within the unit circle", {"pattern": within_the_unit_circle}, sets_the_range=True)
    if not values.dim() or values.shape[-1] < 2 or values.is_complex() or is_constant(values):
        return
    width = values.shape[-1]
    if ((values == 0) | (values <= MASKED)).all():
        yield Pattern("a mask", {"pattern": functools.partial(tiled, given.clone())}, sets_the_range=True)
    if values.dim() > 1 and width == values.shape[-2] and values.isfinite().all():
        if torch.allclose(values, values.mT, rtol=1e-3):
            yield Pattern("symmetric", {"pattern": "positive_definite"}, sets_the_range=True)
        for name, part in (("lower", torch.tril), ("upper", torch.triu)):
            if torch.equal(part(values), values):
                yield Pattern(f"{name} triangular", {"pattern": name}, sets_the_range=True)
    if width % 4 == 0 and ((values != 0).unflatten(-1, (-1, 4)).sum(-1) <= 2).all():
        yield Pattern("2:4 sparse", {"pattern": "two_four"})
    if width % 2 == 0 and torch.equal(*values.chunk(2, -1)):
        yield Pattern("made of two equal halves", {"pattern": "repeated_halves"})
    if width % 2 == 0 and torch.equal(values[..., ::2], values[..., 1::2]):
        yield Pattern("made of equal pairs", {"pattern": "repeated_pairs"})
    for name, predicate, totals in (
        ("probabilities", "rows that add up to 1", values.sum(-1) if values.min() >= 0 else None),
        ("log_probabilities", "rows of log probabilities", values.exp().sum(-1)),
        ("unit_rows", "rows of norm 1", values.norm(dim=-1)),
    ):
        if totals is not None and ((totals - 1).abs() < 0.03).all():  # which is a few roundings of bfloat16
            yield Pattern(f"made of {predicate}", {"pattern": name}, sets_the_range=True)
    if pattern := _columns_with_roles(values):
        yield pattern
    if (values.diff() >= 0).all() and width > 2:
        yield Pattern("sorted", {"pattern": "sorted"})
    yield from _orders(given)
    if values.isfinite().all() and torch.equal(values, values.round()):
        yield Pattern("whole numbers", {"pattern": "whole"})


def _orders(values: torch.Tensor) -> Iterator[Pattern]:
    """Running sums rise or fall along some dimension. Those that start again in each chunk do so nearly throughout."""
    for dim in range(-1, -values.dim() - 1, -1):
        steps = widen(values).diff(dim=dim)
        up, down = int((steps > 0).sum()), int((steps < 0).sum())
        if up + down < FEWEST_SAMPLES or min(up, down) > RESTARTS * (up + down):
            continue
        predicate = f"{'falling' if down > up else 'rising'} along dimension {dim}"
        if up and down:
            options = {"pattern": functools.partial(tiled, values.clone())}
            yield Pattern(f"mostly {predicate}", options, sets_the_range=True)
        else:
            yield Pattern(predicate, {"pattern": functools.partial(sorted_along, dim, down > up)})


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
    return Pattern("made of columns with roles", options, sets_the_range=True)


def float_range(shown: Sequence[torch.Tensor]) -> Options:
    """A range around the examples' values that keeps their sign, if they have one."""
    values = torch.cat([widen(each).flatten() for each in shown])
    values = values[values.isfinite()]
    if values.is_complex() or not values.numel():
        return {}
    low, high = float(values.min()), float(values.max())
    if low == high:
        low, high = sorted((low / 2, high * 2))
    return {"low": _rounded(low, math.floor), "high": _rounded(high, math.ceil)}


def is_like_rand(values: torch.Tensor) -> bool:
    """Whether they are uniform between 0 and 1, by the test of Kolmogorov and Smirnov at about one in a thousand."""
    ordered, count = widen(values).flatten().sort().values, values.numel()
    if count < FEWEST_SAMPLES or not 0 <= ordered[0] <= ordered[-1] <= 1:
        return False
    distance = (ordered - (torch.arange(count) + 0.5) / count).abs().max()
    return bool(distance <= 2 / math.sqrt(count) + torch.finfo(values.dtype).eps)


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
    is_rising = bool((values.diff() >= 0).all()) and width > 1 and not is_constant(values)
    ends_at_a_size = is_rising and bool((values[..., -1] == last).all()) and last in sizes
    if is_rising and not values[..., 0].any():
        if torch.equal(values, torch.arange(width).expand_as(values)):
            yield Pattern("0, 1, 2, ...", {"pattern": counting_up})
            is_rising = False  # if the op does not need that, it does not need the order
        elif ends_at_a_size:
            yield Pattern("offsets from 0 to the total length", {"pattern": "offsets", "low": 0, "high": last})
        else:
            yield Pattern("sorted from 0", {"pattern": "starts", "low": 0})
    if width > 1 and len(totals) == 1 and totals[0] in sizes and totals[0] != width and values.min() >= 0:
        yield Pattern("lengths that add up to a size", {"pattern": "lengths", "low": 0, "high": totals[0]})

    choices = min((size for size in sizes if size > values.max()), default=int(values.max() - values.min()) + 1)
    present = values[values >= 0]  # padding may repeat
    # The chances are those of the birthday problem.
    is_distinct = 1 < present.numel() == present.unique().numel()
    is_distinct_by_chance = math.exp(-present.numel() * (present.numel() - 1) / 2 / choices) > UNLIKELY
    if is_rising and is_distinct and not is_distinct_by_chance:
        yield Pattern("strictly increasing", {"pattern": "increasing"})
    if is_rising:
        yield Pattern("sorted", {"pattern": "sorted"})
    if is_rising and ends_at_a_size:
        yield Pattern("sorted up to a size", {"pattern": "ends", "low": 0, "high": last})
    if is_distinct:
        yield replace(NO_REPEATS, by_chance=is_distinct_by_chance)
    if values.dim() > 1 and width > 1 and (values.sort(-1).values.diff() > 0).all():
        chance = math.exp(-values.numel() * (width - 1) / 2 / choices)
        yield Pattern("free of repeats in each row", {"pattern": "unique"}, by_chance=chance > UNLIKELY)


def is_constant(values: torch.Tensor) -> bool:
    return not values.numel() or bool((values == values.flatten()[0]).all())
