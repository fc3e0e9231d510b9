"""Whether two samples of a random result come from one distribution. Repro scripts embed this; it needs only torch.

A sample has a row for each draw and a column for each element. The first rows of both are a pilot, which chooses
what to measure: each element, some averages over all elements, and products of those elements that go together. The
other rows then get an exact two-sample test on each of these statistics. It assumes only that rows are independent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

# The chance of a false alarm in one comparison. A run makes far fewer than a thousand.
FALSE_ALARM = 1e-9
PILOT_SHARE = 0.25
ANCHORS = 96  # elements for which the pilot seeks a partner
# Right ops differ by this much in a probability, as where a keep rate is rounded to 256ths.
ALLOWED_BIAS = 0.004


class Statistic(NamedTuple):
    """Each has a row for each draw. The op's is an interval, since its values may have been rounded otherwise."""

    describe: Callable[[int], str]  # given the column that differs
    low: torch.Tensor
    high: torch.Tensor
    expected: torch.Tensor


def sample_difference(
    got: torch.Tensor, expected: torch.Tensor, slack: torch.Tensor, name: Callable[[int], str]
) -> str | None:
    """`slack` is how far rounding may move each element, and `name` gives the name of the element in a column."""
    statistics = list(_statistics(got, expected, slack, name))
    draws, columns = len(statistics[0].expected), sum(each.expected.shape[1] for each in statistics)
    # A test has two sides and a threshold at each draw, and each of those has at most so many outcomes.
    least = math.log(FALSE_ALARM / (columns * 2 * draws * (draws + 1)))
    too_wide = None  # an average that errs both ways is a symptom: its elements depend on each other
    for each in statistics:
        above, below = _log_chance(each.low, each.expected), _log_chance(-each.high, -each.expected)
        chances = torch.minimum(above, below)
        if chances.numel() and chances.min() < least:
            column = int(chances.argmin())
            difference = f"{each.describe(column)} (in {len(got):,} draws of each)"
            if len(chances) > 1 or max(above[column], below[column]) > least / 2:
                return difference
            too_wide = too_wide or difference
    return too_wide


def smallest_bias(draws: int, elements: int) -> float:
    """About the least that is seen in a probability that so many independent elements share."""
    return ALLOWED_BIAS + 1.25 * math.sqrt(40 / (draws * (1 - PILOT_SHARE)) / elements)


def _log_chance(larger: torch.Tensor, smaller: torch.Tensor) -> torch.Tensor:
    """For each column, that of the most lopsided split at any threshold, if both samples had one distribution."""
    count = len(larger)
    thresholds = smaller.T.contiguous().sort().values
    others_below = torch.searchsorted(thresholds, thresholds, right=True)
    own_below = torch.searchsorted(larger.T.contiguous().sort().values, thresholds, right=True).minimum(others_below)

    def log_choose(total: int) -> torch.Tensor:
        chosen = torch.arange(total + 1, dtype=torch.float64)
        return math.lgamma(total + 1) - (chosen + 1).lgamma() - (total - chosen + 1).lgamma()

    one, both = log_choose(count), log_choose(2 * count)
    chances = one[own_below] + one[others_below] - both[own_below + others_below]
    return chances.amin(1)


def _statistics(
    got: torch.Tensor, expected: torch.Tensor, slack: torch.Tensor, name: Callable[[int], str]
) -> Iterator[Statistic]:
    """Those that explain a difference best come first."""
    pilots = math.ceil(len(got) * PILOT_SHARE)
    pilot = expected[:pilots].T.contiguous().sort().values

    # Both are measured some slack away from the pilot's values, so that rounding moves no value across a step.
    ranks = [_share_up_to(pilot, each) for each in (got + slack, got + 3 * slack, expected + 2 * slack)]
    frequencies = [_frequency(pilot, each, slacks * slack) for each, slacks in ((got, 1), (got, 3), (expected, 2))]

    def pooled(text: str, low: torch.Tensor, high: torch.Tensor, other: torch.Tensor, bias: float) -> Statistic:
        low, high, other = (each[pilots:].double().mean(1, keepdim=True) for each in (low, high, other))
        return Statistic(lambda _: text, low - bias, high + bias, other)

    def one_element(column: int) -> str:
        ours, theirs = (f"{each[:, column].mean():.4g} ± {each[:, column].std():.2g}" for each in (got, expected))
        return f"{name(column)} is distributed otherwise: {ours}, expected {theirs}"

    yield Statistic(one_element, (got - slack)[pilots:], (got + slack)[pilots:], expected[pilots:])
    low, high, other = frequencies
    yield pooled("it takes values that it should not", high == 0, low == 0, other == 0, 0)
    # The same from the other side. The op's own draws say how many values its pilot misses by chance.
    own_pilot = got[:pilots].T.contiguous().sort().values
    missed, theirs = _frequency(own_pilot, got, slack) == 0, _frequency(own_pilot, expected, 3 * slack) == 0
    yield pooled("it never takes some values that it should", torch.zeros_like(missed), missed, theirs, ALLOWED_BIAS)
    yield pooled("the likely values come too often or too seldom", low, high, other, ALLOWED_BIAS)
    low, high, other = ranks
    yield pooled("the values are too high or too low on average", low, high, other, ALLOWED_BIAS)
    is_positive = pilot.mean(1) >= 0
    outward = low.where(is_positive, -high), high.where(is_positive, -low), other.where(is_positive, -other)
    yield pooled("the values are too large or too small on average", *outward, ALLOWED_BIAS)
    low, high, other = (each - 0.5 for each in ranks)
    spreads = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high), other.abs()
    yield pooled("the values are spread too widely or too narrowly", *spreads, ALLOWED_BIAS)
    for low, high, other in (frequencies, ranks):
        yield _partners(low, high, other, pilots, name)


def _share_up_to(pilot: torch.Tensor, values: torch.Tensor, right: bool = True) -> torch.Tensor:
    """`pilot` has a sorted row for each element."""
    return torch.searchsorted(pilot, values.T.contiguous(), right=right).T / pilot.shape[1]


def _frequency(pilot: torch.Tensor, values: torch.Tensor, within: torch.Tensor) -> torch.Tensor:
    return _share_up_to(pilot, values + within) - _share_up_to(pilot, values - within, right=False)


def _partners(
    low: torch.Tensor, high: torch.Tensor, expected: torch.Tensor, pilots: int, name: Callable[[int], str]
) -> Statistic:
    """Elements that share their random numbers go together, where the reference's do not."""
    centre, spread = expected[:pilots].mean(0), expected[:pilots].std(0)
    weight = torch.where(spread > 0, 1 / spread, 0)
    got, width = ((low + high) / 2 - centre) * weight, (high - low) / 2 * weight
    expected = (expected - centre) * weight
    anchors = torch.linspace(0, got.shape[1] - 1, ANCHORS).long().unique()
    excess = got[:pilots, anchors].T @ got[:pilots] - expected[:pilots, anchors].T @ expected[:pilots]
    excess[torch.arange(len(anchors)), anchors] = 0
    strengths, partners = excess.abs().max(1)
    signs = excess.gather(1, partners[:, None])[:, 0].sign()

    def products(one: torch.Tensor, other: torch.Tensor, signs: torch.Tensor | int = 1) -> torch.Tensor:
        each = one[pilots:, anchors] * other[pilots:, partners] * signs
        return torch.cat([each, each.mean(1, keepdim=True)], 1)

    def describe(column: int) -> str:
        at = column if column < len(anchors) else int(strengths.argmax())
        pair = f"{name(int(anchors[at]))} and {name(int(partners[at]))}"
        return f"{pair} depend on each other otherwise than they should, as if they shared random numbers"

    middle, sizes = products(got, got, signs), got.abs()
    margin = products(sizes + width, sizes + width) - products(sizes, sizes) + ALLOWED_BIAS
    return Statistic(describe, middle - margin, middle + margin, products(expected, expected, signs))
