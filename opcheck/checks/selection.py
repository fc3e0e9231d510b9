"""Choosing a few good calls for a costly check."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import torch

from opcheck.case import Call, Fill
from opcheck.inputs.edits import elements, refilled, with_simplest_layouts
from opcheck.model.spec import Spec
from opcheck.support.tensors import inexact, widen

QUICK_CALL = 2**15  # elements
LARGE_CALL = 2**22
MOST_MASKED_ELEMENTS = 2**17
MOST_INDEX_TENSORS = 4
SPIKE = 300  # its square is just past float16, and a mean of squares is not


def example_apart(spec: Spec, calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """The example if it is among the calls, and the others. It may be large, so it gets one case of each check."""
    count = int(bool(calls) and calls[0] == spec.example)
    return [*calls[:count]], [*calls[count:]]


def typical_calls(spec: Spec, calls: Sequence[Call], varied: int) -> list[Call]:
    """The example unless it is huge, the first of the others, and so many varied ones. Their values are ordinary."""
    example, others = example_apart(spec, calls)
    others = [call for call in others if elements(call) <= LARGE_CALL and has_moderate_values(call, 16)]
    example = [call for call in example if elements(call) <= LARGE_CALL or not others]
    return [*example, *others[:1], *itertools.islice(most_varied(spec, others[1:]), varied)]


def raggedest(calls: Sequence[Call]) -> list[Call]:
    """The call, if any, in which most sizes are odd and so end in part of any tile, and of those the broadest."""

    def rank(call: Call) -> tuple[int, bool, float]:
        is_usual = [t.dtype for t in call.tensors.values()] == [t.dtype for t in calls[0].tensors.values()]
        odd_over_even = sum(1 if size % 2 else -1 for size in call.sizes.values() if size and size > 1)
        return odd_over_even, is_usual, _breadth(call)

    suitable = [call for call in calls if elements(call) <= LARGE_CALL and has_moderate_values(call, 16)]
    return sorted(suitable, key=rank)[-1:]


def largest_call(spec: Spec, calls: Sequence[Call]) -> list[Call]:
    """The drawn call, if any, that has most elements and ordinary values."""
    ordered = sorted(example_apart(spec, calls)[1], key=elements, reverse=True)
    return [*itertools.islice((call for call in ordered if has_moderate_values(call, 16)), 1)]


def most_varied(spec: Spec, calls: Sequence[Call]) -> Iterator[Call]:
    """Each next call is the one with most traits that no earlier one had."""
    remaining = [(call, _traits(spec, call)) for call in calls]
    seen: set[Hashable] = set()
    while remaining:
        best = max(range(len(remaining)), key=lambda index: len(remaining[index][1] - seen))
        call, traits = remaining.pop(best)
        if traits <= seen:  # every trait has had its turn, so another round begins
            seen = set()
        seen |= traits
        yield call


def _traits(spec: Spec, call: Call) -> set[Hashable]:
    traits: set[Hashable] = {(name, repr(call.inputs[name])) for name in spec.scalars}
    for name, tensor in call.tensors.items():
        traits |= {tensor.dtype, (name, len(tensor.shape))}
        if not inexact(tensor.dtype) and isinstance(tensor.values, Fill):  # so that indices repeat, and reach both ends
            traits.add((name, tensor.values.kind))
        for trait in tensor.traits:
            traits.add((name, trait))
            # Twice the weight: reordered dimensions are the one layout that a compiler keeps between ops.
            if trait in ("transposed", "permuted"):
                traits.add((name, trait, "again"))
    for name, size in call.sizes.items():
        if size is not None:  # sizes count as alike unless they differ in being 0 or 1, aligned, or long
            traits.add((name, min(size, 2), size % 8 == 0, size > 100))
    return traits


def largest_plain_calls(calls: Sequence[Call]) -> list[Call]:
    """For each floating-point dtype that comes first in a call, the broadest such call with ordinary values."""
    largest = {}
    for call in sorted(calls, key=_breadth):
        floats = [tensor for tensor in call.tensors.values() if inexact(tensor.dtype)]
        if floats and elements(call) <= QUICK_CALL and has_moderate_values(call, 8):
            if widen(floats[0].tensor()).abs().mean() > 0.1:
                largest[floats[0].dtype] = call
    return [*largest.values()]


def of_other_forms(calls: Sequence[Call]) -> list[Call]:
    """The broadest quick call with the highest rank, and the same for each dtype, where the first call has others."""
    if not calls or not calls[0].tensors:
        return []
    name, first = next(iter(calls[0].tensors.items()))
    quick = [c for c in calls if name in c.tensors and elements(c) <= QUICK_CALL and has_moderate_values(c, 16)]
    by_dtype = {call.tensors[name].dtype: call for call in sorted(quick, key=_breadth)}
    # A dimension of 1 is no more than no dimension.
    highest = max(quick, key=lambda c: (sum(size > 1 for size in c.tensors[name].shape), _breadth(c)), default=None)
    higher = [highest] if highest and len(highest.tensors[name].shape) > len(first.shape) else []
    return [*higher, *(call for dtype, call in by_dtype.items() if dtype != first.dtype)]


def _breadth(call: Call) -> float:
    """Many rows of many elements show a small error best, which a few very long rows do not."""
    return math.prod(min(size, 64) for size in call.sizes.values() if size)


def has_moderate_values(call: Call, limit: float = 64) -> bool:
    """Whether every tensor has elements, none of them NaN or past `limit`. Products of such values do not overflow."""
    return all(tensor.numel for tensor in call.tensors.values()) and call.largest_float <= limit


def with_long_masks(spec: Spec, calls: Sequence[Call]) -> Iterator[Call]:
    """The longest rows, each beginning with -inf. A running maximum is then -inf for a whole block.

    They also come with a number set to 0, since a term that is switched off by a factor makes NaN of a mask.
    """
    names = [name for name, param in spec.tensors.items() if "masked" in param.values and param.dims]

    def length(call: Call) -> int:
        tensors = [tensor for name, tensor in call.tensors.items() if name in names and tensor.dtype.is_floating_point]
        return max((tensor.shape[-1] for tensor in tensors if tensor.shape and tensor.numel), default=0)

    affordable = [call for call in calls if length(call) and elements(call) <= MOST_MASKED_ELEMENTS]
    zeros = [{name: v} for name, param in spec.scalars.items() for v in param.choices[1:] if repr(v) == "0.0"]
    for call in sorted(affordable, key=length)[::-1][:2]:
        plain = with_simplest_layouts(spec, call)
        # Every index is at the end of its range, and so points past the mask.
        ends = {name: t for name, t in refilled(spec, plain, "constant").tensors.items() if not inexact(t.dtype)}
        for seed, scalars in itertools.product((0, 1), [{}, *zeros[:1]]):
            yield refilled(spec, plain, "masked", seed).with_inputs(ends | scalars)


def with_a_spike(spec: Spec, calls: Sequence[Call]) -> Iterator[Call]:
    """An ordinary call with one large element in a float16 tensor. Drawn outliers mostly overflow the result too."""
    for name, param in spec.tensors.items():
        if name in spec.plain_tensors and "outlier" in param.values and not (param.pattern or param.high is not None):
            in_float16 = [call for call in calls if name in call.tensors and call.tensors[name].dtype == torch.float16]
            for call in largest_plain_calls(in_float16)[:1]:
                plain = with_simplest_layouts(spec, call)
                values = plain.tensors[name].tensor().clone(memory_format=torch.contiguous_format)
                values.view(-1)[0] = SPIKE
                yield plain.with_inputs({name: plain.tensors[name].with_values(values)})


def with_other_indices(spec: Spec, calls: Sequence[Call]) -> Iterator[Call]:
    """Typical calls, each with new values in one tensor of indices, lengths or flags. Together those would often
    reach every element of the other inputs.
    """
    for call in (*typical_calls(spec, calls, 0)[:1], *raggedest(calls)):
        plain = with_simplest_layouts(spec, call)
        other = refilled(spec, plain, seed=1).tensors
        names = [name for name, tensor in other.items() if not inexact(tensor.dtype)]
        yield from (plain.with_inputs({name: other[name]}) for name in names[:MOST_INDEX_TENSORS])
