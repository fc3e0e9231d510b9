"""Random calls of a spec, in which everything varies at once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st

from opcheck.case import KINDS, Call, Input
from opcheck.compat import hypothesis_on_its_own
from opcheck.domain import OneOf, Size, SparseTensor, Tensor
from opcheck.inputs.layouts import layouts
from opcheck.inputs.simplest import ORDERS, SPREADS, Structure, tensor_input
from opcheck.inputs.sizes import EDGES, LONG, LONGEST, SMALL, fitted
from opcheck.model.spec import Spec

_KINDS = st.sampled_from(("normal",) * 7 + ("integers", "positive") * 2 + KINDS[3:])
_SEEDS = st.integers(0, 2**16)
_DIE = st.sampled_from(range(12))


def size_values(size: Size) -> st.SearchStrategy[int | None]:
    """Mostly small, since several sizes multiply. A value's share of the list is its weight."""
    if size.choices:
        values: list[int | None] = [*size.choices]
    elif size.optional and size.example is None:
        values = [size.nearest(value) for value in (1, 2, 3) * 6 + (0, 4, 5, 17)]
    else:
        values = [size.nearest(value) for value in (1,) * 7 + SMALL * 4 + (0, 0) + EDGES + LONG + (LONGEST,)]
        values += [size.nearest(size.multiple_of * count) for count in (1, 2, 3, 5)] * 2 * (size.multiple_of > 1)
        values += [size.plain] * 10
    absent = len(values) // (1 if size.example is None else 8) if size.optional else 0
    return st.sampled_from([None] * absent + values)


def calls(spec: Spec) -> st.SearchStrategy[Call]:
    """Calls of a spec as plain data, shrinking toward its simplest."""
    size_choices = {name: size_values(size) for name, size in spec.sizes.items()}
    dtypes = st.sampled_from((spec.dtypes[0], *spec.dtypes))

    @functools.cache
    def choices(*options: Any) -> st.SearchStrategy[Any]:
        return st.sampled_from(options)

    def index(draw: st.DrawFn, count: int) -> int:
        """The first choice gets extra weight, so that a call with many scalars keeps some of them plain."""
        return draw(choices(*[0] * (count // 2), *range(count)))

    def tensor(draw: st.DrawFn, param: Tensor, sizes: Any, dtype: Any, kind: str, seed: int) -> Input:
        if param.optional and draw(_DIE) >= (5 if param.absent else 9):
            return None
        if param.dtype:
            dtype = param.dtype[index(draw, len(param.dtype))]
        elif param.mixed and draw(_DIE) >= 10:
            own = draw(dtypes)
            is_the_other_half = {own, dtype} == {torch.float16, torch.bfloat16}  # which no model mixes
            dtype = dtype if spec.inferred and is_the_other_half else own
        roll = draw(_DIE)
        kind = kind if roll < 8 else "normal" if roll < 11 else draw(_KINDS)
        broadcast = [dim for dim in param.broadcast if draw(_DIE) >= 9]
        if spec.inferred and 0 in sizes.values():  # only torch's own rules say that 1 is broadcast against 0
            broadcast = []
        layout = draw(layouts(len(param.shape(sizes)), param.usable_layouts))
        structure = None
        if isinstance(param, SparseTensor):
            structure = Structure(
                draw(choices(*param.formats)),
                SPREADS[index(draw, len(SPREADS))],
                ORDERS[index(draw, len(ORDERS))],
                draw(choices(*param.blocksizes)),
                draw(choices(*param.index_dtypes)),
                draw(layouts(2, [name for name in param.layouts if name != "expanded"])),
            )
        return tensor_input(param, sizes, dtype, kind, seed, layout, broadcast, structure)

    @st.composite
    def call(draw: st.DrawFn) -> Call:
        sizes = {name: draw(values) for name, values in size_choices.items()}
        present = [name for name in sizes if sizes[name]]
        if len(present) > 1 and draw(_DIE) >= 10:  # equal sizes hide a missed transpose from every shape check
            *_, first, second = draw(st.permutations(present))
            sizes[second] = spec.sizes[second].nearest(sizes[first] or 0)
        sizes = fitted(spec, sizes, spare=[max(present, key=lambda name: sizes[name] or 0)] if present else [])
        dtype, kind, seed = draw(dtypes), draw(_KINDS), draw(_SEEDS)
        inputs: dict[str, Input] = {}
        for position, (name, param) in enumerate(spec.params.items()):
            if isinstance(param, Tensor):
                inputs[name] = tensor(draw, param, sizes, dtype, kind, seed + 12 * position)
            elif isinstance(param, OneOf):
                inputs[name] = param.choices[index(draw, len(param.choices))]
            else:
                inputs[name] = param.value(sizes)
        # Most calls are to have a reference, however many of the op's arguments it lacks.
        drawn = Call(sizes, inputs)
        return spec.as_shared(drawn) if spec.unshared and draw(_DIE) < 10 else drawn

    return call()


def sample(spec: Spec, seed: int) -> Iterator[Call]:
    """An endless stream of calls, the same for the same seed."""
    # A long Hypothesis run spends most of its examples on near copies of earlier ones. Short runs of a few calls
    # for each example stay varied, and hold little in memory.
    few = st.tuples(*[calls(spec)] * (4 if len(spec.params) < 8 else 1))
    for run in itertools.count():
        yield from _draw(few, seed * 1_000_003 + run)


def _draw(few: st.SearchStrategy[tuple[Call, ...]], seed: int) -> list[Call]:
    drawn: list[tuple[Call, ...]] = []

    def collect(some: tuple[Call, ...]) -> None:
        drawn.append(some)

    settings = hypothesis.settings(
        max_examples=9,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        derandomize=False,
        database=None,
        deadline=None,
    )
    with hypothesis_on_its_own():  # `given` looks for an outer test as soon as it is applied
        hypothesis.seed(seed)(settings(hypothesis.given(few)(collect)))()
    return [call for some in drawn[1:] or drawn for call in some]  # the first example is always the simplest
