"""Arguments that go with others in a way that no pattern describes, as a kernel's precomputed tables do.

Drawn on their own, they would make every call invalid. So they keep the example's shapes, and what ties them together.
"""

from __future__ import annotations

import functools

from opcheck.case import Call, Dense
from opcheck.domain import Tensor
from opcheck.infer.draft import Draft, Loosening
from opcheck.infer.probes import Handling
from opcheck.infer.table import FEWEST_SAMPLES, some_rows
from opcheck.relations import zero_where
from opcheck.support.tensors import inexact, widen

SEEDS = (0, 12)
MANY_ZEROS = 0.1  # of a tensor's elements
MOST_EXTENTS = 24  # in a table of shapes


def keep_derived_arguments(draft: Draft) -> None:
    prober, example = draft.prober, draft.example.call
    candidates = [name for name, param in draft.free_tensors.items() if type(param) is Tensor and not param.mutated]
    integers = [name for name in candidates if not inexact(example.tensors[name].dtype)]
    suspects = [n for n in candidates if (_is_ignored(draft, n) if n in integers else _has_meant_zeros(draft, n))]
    derived = [name for name in suspects if prober.has_reference and _cannot_be_drawn(draft, name)]
    if not derived or not prober.is_right(example):
        return
    sources = [name for name in integers if name not in suspects and not _can_be_drawn(draft, name)]
    for name in derived:
        _keep_as_it_is(draft, name)
    for name in sources:
        draft.freeze(name)


def suspect_other_extents(draft: Draft) -> None:
    """A table of heights and widths cannot be drawn, since their products must add up to a length. Yet it can get
    others with the same products, which shows an op that mixes up the two.
    """
    if not draft.prober.has_reference or not draft.prober.asks_on_cpu:
        return
    tensors = draft.example.call.tensors
    integers = [name for name in tensors if not inexact(tensors[name].dtype)]
    for name in draft.frozen & {*integers}:
        table = tensors[name].tensor()
        if table.dim() and table.shape[-1] > 1 and table.numel() <= MOST_EXTENTS and table.min() > 0:
            other, is_even = table.clone(), table[..., -1] % 2 == 0
            other[..., -2] *= 1 + is_even
            other[..., -1] //= 1 + is_even
            call = draft.call().with_inputs({name: Dense.of(other)})
            has_dependants = any(_is_ignored(draft, each) for each in integers if each != name)
            if is_even.any() and not has_dependants and draft.prober.is_valid(call):
                draft.suspects.append(call)


def _draws(draft: Draft, name: str) -> list[Call]:
    return [draft.drawn(name, draft.tensors[name], seed=seed) for seed in SEEDS]


def _is_ignored(draft: Draft, name: str) -> bool:
    """By the reference, which works it out from the other arguments."""
    return draft.prober.has_reference and draft.prober.ask(draft.example.call, *_draws(draft, name)).same == (
        True,
        True,
    )


def _has_meant_zeros(draft: Draft, name: str) -> bool:
    """As a triangle has. Those after a ReLU or a dropout are plain test data, and lie elsewhere in each slice."""
    tensor = draft.example.call.tensors[name].tensor()
    if draft.tensors[name].pattern or tensor.numel() < FEWEST_SAMPLES or tensor.is_complex():
        return False
    zeros = widen(some_rows(tensor)) == 0
    is_one_mask = any(size > 1 and zeros.all(dim).equal(zeros.any(dim)) for dim, size in enumerate(zeros.shape))
    return is_one_mask and MANY_ZEROS < float(zeros.float().mean()) < 1


def _cannot_be_drawn(draft: Draft, name: str) -> bool:
    """Whether the op always fails on the example with other values in this tensor alone."""
    return all(draft.prober.handling(call).fails for call in _draws(draft, name))


def _can_be_drawn(draft: Draft, name: str) -> bool:
    return all(draft.prober.handling(call, gradients=True) is Handling.RIGHT for call in _draws(draft, name))


def _keep_as_it_is(draft: Draft, name: str) -> None:
    free, tensor = draft.tensors[name], draft.example.call.tensors[name]
    draft.freeze(name)
    predicate = "made to go with the other arguments"
    if inexact(tensor.dtype):
        draft.tensors[name] = free.but(pattern=functools.partial(zero_where, widen(tensor.tensor()) == 0))
        predicate = "zero in certain places"

    def apply(looser: Draft) -> None:
        looser.tensors[name] = looser.tensors[name].but(pattern=free.pattern)

    def calls(looser: Draft) -> list[Call]:
        return [looser.call(tensors={name: looser.tensors[name]}, seed=seed) for seed in SEEDS]

    draft.loosenings.append(Loosening(name, predicate, apply, calls, may_be_dropped=False))
