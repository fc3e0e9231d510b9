"""Fixed calls that run before the random ones, so that the common faults are found on every seed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opcheck.case import KINDS, Call, Dense, Layout
from opcheck.case.values import TOTALLING_PATTERNS
from opcheck.domain import Formula, Size, SparseTensor
from opcheck.inputs.edits import resized
from opcheck.inputs.simplest import ORDERS, SPREADS, Structure, simplest_call, tensor_input
from opcheck.inputs.sizes import LONGEST, fitted, odd_sizes, simplest_sizes
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact

EVEN_SEGMENTS = (3, 1), (3, 3), (2, 16)  # how many, and how long
CONSTANT_ZERO = 1  # the variant of the kind "constant" whose value is 0


def corners(spec: Spec, seed: int) -> Iterator[Call]:
    """Takes from each family in turn, so that a short run still meets some of each."""
    yield simplest_call(spec, seed=12 * seed)
    plan = _Corners(spec, 12 * seed)
    families = plan.layouts(), plan.sizes(), plan.values(), plan.structures(), plan.choices(), plan.pairs()
    for group in itertools.zip_longest(*families, plan.zeroed(), plan.even_segments()):
        yield from filter(None, group)


class _Corners:
    def __init__(self, spec: Spec, seed: int) -> None:
        self.spec, self.seed = spec, seed
        # Near the plain sizes, since the reference may require more of them than a spec can say, such as m <= n.
        self.simplest = fitted(spec, simplest_sizes(spec))
        self.odd = fitted(spec, odd_sizes(spec))
        self.batched = self.sized(self.odd, **{name: 2 for name, value in self.odd.items() if value is None})
        self.halves = [dtype for dtype in spec.dtypes if dtype in (torch.float16, torch.bfloat16)]
        self.present = [name for name, value in self.simplest.items() if value is not None]

    def sized(self, base: dict[str, int | None], /, **changes: int) -> dict[str, int | None]:
        changed = {name: self.spec.sizes[name].nearest(value) for name, value in changes.items()}
        return fitted(self.spec, base | changed, spare=changes)

    def call(self, sizes: Any, dtype: torch.dtype | None = None, kind: str = "normal", variant: int = 0) -> Call:
        return simplest_call(self.spec, sizes, dtype, kind, self.seed + variant)

    def varied(self, sizes: Any, name: str, dtype: torch.dtype | None = None, variant: int = 0, **options: Any) -> Call:
        """The plain call with one tensor drawn otherwise."""
        param = self.spec.tensors[name]
        dtype = dtype or (param.dtype or self.spec.dtypes)[0]
        seed = self.seed + 120 + variant
        return self.call(sizes).with_inputs({name: tensor_input(param, sizes, dtype, seed=seed, **options)})

    def layouts(self) -> Iterator[Call]:
        seen = set()
        for sizes, wanted in ((self.simplest, None), (self.batched, ("transposed", "permuted", "channels_last"))):
            for position, (name, param) in itertools.product(range(1, 8), self.spec.tensors.items()):
                rank = len(param.shape(sizes))
                for trait in param.usable_layouts[position : position + 1]:
                    layout, key = Layout.named(trait, rank), (name, trait, param.shape(sizes))
                    if layout.names(rank) == (trait,) and key not in seen and (not wanted or trait in wanted):
                        seen.add(key)
                        yield self.varied(sizes, name, layout=layout)

    def sizes(self) -> Iterator[Call]:
        yield self.call(self.odd)
        yield self.call(self.batched)
        for value, name in itertools.product((1, 0, 131, 33), self.present):
            yield self.call(self.sized(self.simplest, **{name: value}))
        yield self.call(self.sized(self.simplest, **dict.fromkeys(self.present, 1)))
        yield self.call(self.sized(self.simplest, **dict.fromkeys(self.present, 4)))
        for name in self.present:
            yield self.call(self.sized(self.simplest, **{name: (self.simplest[name] or 0) // 2 - 1}))
            yield self.call(self.sized(self.odd, **{name: 2051}))

    def values(self) -> Iterator[Call]:
        for kind in KINDS[1:]:
            if any(kind in param.values for param in self.spec.tensors.values()):
                yield self.call(self.simplest, kind=kind)

    def zeroed(self) -> Iterator[Call]:
        """A bias, an adapter's weight and an optimiser's state all start as zeros, beside ordinary other inputs."""
        for name, param in self.spec.tensors.items():
            if inexact((param.dtype or self.spec.dtypes)[0]) and "constant" in param.values:
                yield self.varied(self.simplest, name, kind="constant", variant=CONSTANT_ZERO)

    def even_segments(self) -> Iterator[Call]:
        """Packed sequences of one length, which an op may take for a plain batch. Drawn lengths seldom are."""
        for (count, length), (name, param) in itertools.product(EVEN_SEGMENTS, self.spec.tensors.items()):
            is_packed = param.pattern in TOTALLING_PATTERNS and isinstance(param.high, Size | Formula)
            if not is_packed or len(param.dims) != 1:
                continue
            ends, total = length * torch.arange(count + 1), Formula.of(param.high)
            values = {"offsets": ends, "ends": ends[1:], "lengths": ends.diff()}[str(param.pattern)]
            wanted = zip((param.dims[0], total), (count, count * length))
            sizes = self.sized(self.simplest, **{size.name: value for each, value in wanted for size in each.sizes})
            if param.shape(sizes) == values.shape and total.value(sizes) == count * length:
                call = self.varied(sizes, name)
                yield call.with_inputs({name: Dense.of(values.to(call.tensors[name].dtype))})

    def choices(self) -> Iterator[Call]:
        plain = self.call(self.simplest)
        yield from (self.call(self.simplest, dtype) for dtype in self.spec.dtypes[1:])
        scalars = [[{name: v} for v in param.choices[1:]] for name, param in self.spec.scalars.items()]
        yield from (plain.with_inputs(one) for group in itertools.zip_longest(*scalars) for one in group if one)
        for name in self.spec.unshared:  # with no reference, only a layout or a ragged end can show a fault
            for call in itertools.islice(self.layouts(), 2):
                yield resized(self.spec, call, self.odd).with_inputs({name: self.spec.scalars[name].choices[1]})
        for name, param in self.spec.tensors.items():
            if param.optional:
                yield self.varied(self.simplest, name) if param.absent else plain.with_inputs({name: None})
            others = param.dtype[1:] or (self.spec.dtypes[1:2] if param.mixed else ())
            yield from (self.varied(self.simplest, name, dtype) for dtype in others)
            yield from (self.varied(self.simplest, name, broadcast=[dim]) for dim in param.broadcast)

    def structures(self) -> Iterator[Call]:
        for name, param in self.spec.tensors.items():
            for base in (Structure(each) for each in param.formats) if isinstance(param, SparseTensor) else ():
                assert isinstance(param, SparseTensor)
                changes: list[dict[str, Any]] = [{"spread": spread} for spread in SPREADS]
                changes += [{"index_dtype": dtype} for dtype in param.index_dtypes[1:] if base.format != "coo"]
                if base.format == "coo":
                    traits = [trait for trait in ("transposed", "stepped", "padded") if trait in param.layouts]
                    changes += [{"index_layout": Layout.named(trait, 2)} for trait in traits]
                    changes += [{"order": order} for order in ORDERS[1:]]
                elif base.format in ("bsr", "bsc"):
                    changes += [{"blocksize": blocksize} for blocksize in param.blocksizes[1:]]
                yield from (self.varied(self.simplest, name, structure=replace(base, **change)) for change in changes)

    def pairs(self) -> Iterator[Call]:
        """Faults that need two things at once: another dtype, or a long row, with the values that expose it."""
        for dtype in self.halves:
            yield self.call(self.simplest, dtype, "large")
        if torch.float32 in self.spec.dtypes[1:]:  # half precision cannot hold a large mean beside a small spread
            yield self.call(self.simplest, torch.float32, "shifted")
        for name in self.present if self.halves else ():  # a single key or class, with scores far from 0
            yield self.call(self.sized(self.simplest, **{name: 1}), self.halves[0], "halves")
        mixed = [name for name, param in self.spec.tensors.items() if param.mixed and torch.float32 in self.spec.dtypes]
        for dtype in self.halves[:1] if mixed else ():
            half, wide = self.call(self.simplest, dtype), self.call(self.simplest, torch.float32)
            for names in dict.fromkeys([(*mixed,), *((name,) for name in mixed)]):
                yield half.with_inputs({name: wide.inputs[name] for name in names})
        for name in self.spec.tensors if len(self.spec.tensors) > 1 else ():  # the reference may never read this NaN
            yield self.varied(self.simplest, name, kind="nan")
        for name in reversed(self.present):
            yield from (self.call(self.sized(self.odd, **{name: LONGEST}), dtype, "positive") for dtype in self.halves)
            yield from (self.call(self.sized(self.odd, **{name: 70}), kind=kind) for kind in ("peaks", "negative"))
        for dtype, kind in itertools.product(self.halves, ("tiny", "outlier", "shifted")):
            yield self.call(self.simplest, dtype, kind)
        for name in reversed(self.present):
            yield from (self.call(self.sized(self.odd, **{name: 300}), kind=kind) for kind in ("masked", "integers"))
        for name in self.spec.tensors if len(self.spec.tensors) > 1 else ():
            yield from (self.varied(self.simplest, name, kind=kind) for kind in ("zeros", "special_rows"))
        for kind, dtype in itertools.product(("zeros", "integers", "nan", "infinite"), self.spec.dtypes[1:]):
            yield self.call(self.simplest, dtype, kind)
