"""Sizes where kernels go wrong: 0, 1, and on each side of the edge of a tile."""

from __future__ import annotations

import math
from collections.abc import Collection

from opcheck.case.call import Sizes
from opcheck.model.spec import Spec

SMALL = (2, 3, 4, 5, 6, 7, 8, 9)
EDGES = (12, 15, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65)
LONG = (127, 128, 129, 130, 200, 256, 257, 515, 1027)
LONGEST = 8203  # past the point where a half-precision sum stops growing, even with several lanes


def simplest_sizes(spec: Spec) -> dict[str, int | None]:
    return bounded(spec, {name: size.plain for name, size in spec.sizes.items()})


def bounded(spec: Spec, sizes: Sizes) -> dict[str, int | None]:
    """With each size inside the bounds that other sizes set. The spec lists those others first."""
    moved = dict(sizes)
    for name, size in spec.sizes.items():
        moved[name] = size.within_bounds(moved)
    return moved


def odd_sizes(spec: Spec) -> dict[str, int | None]:
    """Small sizes that all differ, so that no mix-up of two dimensions goes unseen."""
    values = (3, 5, 7, 2, 6, 9, 4)
    return {
        name: None
        if size.plain is None
        else size.nearest(values[index % len(values)] * (1 if size.multiple_of > 8 else size.multiple_of))
        for index, (name, size) in enumerate(spec.sizes.items())
    }


def fitted(spec: Spec, sizes: Sizes, spare: Collection[str] = ()) -> dict[str, int | None]:
    """`sizes`, reduced until the tensors are cheap to test. Those in `spare` are reduced last."""
    sizes = bounded(spec, sizes)
    # An output may combine sizes that no one input has together.
    largest_product = max(64 * spec.max_elements, 2 * math.prod(size.example or 1 for size in spec.sizes.values()))

    def too_big() -> bool:
        largest = max((math.prod(filter(None, t.shape(sizes))) for t in spec.tensors.values()), default=0)
        return largest > spec.max_elements or math.prod(filter(None, sizes.values())) > largest_product

    while too_big():
        smaller = {name: spec.sizes[name].nearest(max(value // 3, 1)) for name, value in sizes.items() if value}
        reducible = [name for name in smaller if smaller[name] < (sizes[name] or 0)]
        if not reducible:
            break
        name = max(reducible, key=lambda name: (name not in spare, sizes[name]))
        sizes[name] = smaller[name]
    return bounded(spec, sizes)
