"""Layouts: most have one awkward trait, some have two or three."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from opcheck.case import CONTIGUOUS, LAYOUTS, Layout
from opcheck.errors import require_known


def layouts(rank: int, names: Sequence[str] = LAYOUTS) -> st.SearchStrategy[Layout]:
    """Layouts of a tensor of `rank` dimensions that have only the named traits."""
    return _layouts(rank, require_known("layout", names, LAYOUTS))


@functools.cache
def _layouts(rank: int, names: tuple[str, ...]) -> st.SearchStrategy[Layout]:
    groups = [group for name in names if (group := _variants(name, rank))] or [[CONTIGUOUS]]
    # Each name gets the same share of the list, however many variants it has.
    single = [layout for group in groups for layout in itertools.islice(itertools.cycle(group), 24)]
    plain = [groups[0][0]] * (len(single) // 3)
    extra = [CONTIGUOUS] * 3 * len(single) + [layout for layout in single if not layout.order]
    return st.builds(_combined, st.sampled_from(plain + single), st.sampled_from(extra))


def _variants(name: str, rank: int) -> list[Layout]:
    dims = range(-rank, 0)
    simplest = Layout.named(name, rank)
    match name:
        case "permuted":
            orders = [*itertools.permutations(dims[-4:]), tuple(reversed(dims))]
            found = [Layout(order=order).fitted(rank) for order in orders]
        case "padded":
            found = [Layout(pad=pad).fitted(rank) for pad in (1, 8, 16)]
        case "stepped":
            found = [Layout(stepped=(dim,)) for dim in dims]
        case "offset":
            found = [Layout(offset=offset) for offset in (3, 8, 2)]
        case "expanded":
            found = [Layout(expanded=(dim,)) for dim in dims] + [Layout(expanded=tuple(dims))]
        case _:
            found = []
    return [layout for layout in dict.fromkeys([simplest, *found]) if layout.names(rank) == (name,)]


def _combined(first: Layout, second: Layout) -> Layout:
    return replace(
        first,
        pad=first.pad or second.pad,
        stepped=first.stepped or second.stepped,
        expanded=first.expanded or second.expanded,
        offset=first.offset or second.offset,
    )
