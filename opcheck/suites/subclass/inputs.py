"""The inputs of each spec. Shapes and earlier steps are few, so their pairs are listed and not left to chance."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

from opcheck.case import Call, Layout
from opcheck.domain import Size
from opcheck.inputs.calls import sample
from opcheck.inputs.corners import corners
from opcheck.inputs.simplest import simplest_call
from opcheck.inputs.sizes import simplest_sizes
from opcheck.model.spec import Spec
from opcheck.suites.subclass.survey import Survey

Shape = tuple[int, ...]


class Inputs:
    def __init__(self, survey: Survey, seed: int) -> None:
        self.seed, self.random = seed, random.Random(seed)
        example, lengths = survey.shape, [sorted({*own}) for own in survey.lengths]
        oblong = _oblong(example, lengths)
        sides = sorted(survey.squares, key=lambda side: abs(side - min(example[-2:])))
        # A missed transpose changes the shape of one of these, and only the values of the other.
        self.main = [oblong, *((*example[:-2], side, side) for side in sides[:1])]
        thinnest = [(*oblong[:dim], own[0], *oblong[dim + 1 :]) for dim, own in enumerate(lengths)]
        drawn = [tuple(map(self.random.choice, lengths)) for _ in range(3)]
        self.others = [shape for shape in dict.fromkeys([example, *thinnest, *drawn]) if shape not in self.main]
        for own in lengths[-2:]:
            own += sides
        self.sizes = [Size(f"d{dim}", example=oblong[dim], choices=sorted({*own})) for dim, own in enumerate(lengths)]

    def call(self, spec: Spec, shape: Shape, sizes: dict[str, int] | None = None, **scalars: str | None) -> Call:
        own = {size.name: length for size, length in zip(self.sizes, shape)}
        seed = 12 * self.random.randrange(2**16)
        return simplest_call(spec, simplest_sizes(spec) | own | (sizes or {}), seed=seed).with_inputs(scalars)

    def for_make(self, spec: Spec) -> Iterator[Call]:
        for layout in ("contiguous", "transposed", "padded", "stepped", "offset"):
            yield from (_laid_out(self.call(spec, shape), "w", layout) for shape in [*self.main, *self.others])

    def for_step(self, spec: Spec) -> Iterator[Call]:
        yield from (self.call(spec, shape) for shape in [*self.main, *self.others])
        for after, shape in itertools.product(spec.scalars["after"].choices[1:], self.main):
            yield self.call(spec, shape, after=str(after))

    def for_sequence(self, spec: Spec) -> Iterator[Call]:
        for shape in itertools.cycle([*self.main, *self.main, *self.others]):
            steps = {name: self.random.choice(scalar.choices) for name, scalar in spec.scalars.items()}
            yield self.call(spec, shape).with_inputs(steps)

    def for_product(self, spec: Spec) -> Iterator[Call]:
        yield from self.for_step(spec)
        batched = {name: 2 + index for index, name in enumerate(spec.sizes) if name.startswith("batch")}
        # Torch takes a product apart in another way for each rank, layout and mode.
        for sizes in [{}, dict([*batched.items()][:1]), batched][: 3 if batched else 1]:
            for mode, layout in itertools.product(spec.scalars["mode"].choices, ("contiguous", "transposed")):
                yield _laid_out(self.call(spec, self.random.choice(self.main), sizes, mode=str(mode)), "x", layout)
        yield from itertools.islice(corners(spec, self.seed % 2**32), 45)
        yield from itertools.islice(sample(spec, self.seed), 24)

    def for_tracing(self, spec: Spec) -> Iterator[Call]:
        return itertools.islice(corners(spec, self.seed % 2**32), 12)


def _oblong(shape: Shape, lengths: Sequence[Sequence[int]]) -> Shape:
    """The shape, or the nearest that is not square if `make` takes one."""
    if len(shape) < 2 or shape[-2] != shape[-1]:
        return shape
    others = [(*shape[:-2], n, shape[-1]) for n in lengths[-2]] + [(*shape[:-1], n) for n in lengths[-1]]
    others = [other for other in others if other != shape and min(other[-2:]) > 1]
    return min(others, key=lambda other: abs(other[-2] - other[-1]), default=shape)


def _laid_out(call: Call, name: str, layout: str) -> Call:
    tensor = call.tensors[name]
    return call.with_inputs({name: tensor.with_layout(Layout.named(layout, len(tensor.shape)))})  # type: ignore[union-attr]
