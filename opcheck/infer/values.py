"""Which values each tensor may hold: ranges, index bounds, and patterns such as sortedness."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from opcheck.case import Dense
from opcheck.domain import Tensor, fixed_values
from opcheck.infer.draft import Draft
from opcheck.tensors import inexact, widen

FAR = 100_000  # an integer this far past the example's is no index
# An example has these by chance often enough, and ops that need them without saying so are often at fault.
_WEAK_PATTERNS = ("sorted", "unique")


def infer_values(draft: Draft) -> None:
    prober = draft.prober
    finite = not prober.broken and prober.ask(draft.base).finite
    _learn_strictness(draft)
    prober.partial = prober.loose and (bool(prober.mutated) or _ignores_a_count(draft))
    for name, tensor in draft.base.tensors.items():
        if not isinstance(tensor, Dense) or not tensor.numel or tensor.dtype == torch.bool:
            continue
        param = draft.tensors[name]
        ranges = _float_ranges(tensor) if inexact(tensor.dtype) else iter([_integer_range(draft, name, tensor)])
        patterns = list(_patterns(tensor, {*draft.slots().values()}))

        def valid(candidate: Tensor, name: str = name) -> bool:
            return all(prober.accepts(draft.drawn(name, candidate, seed=seed), finite) for seed in (0, 12))

        plain = [param.but(**limits) for limits in ranges]
        shaped = [plain[0].but(**pattern) for pattern in patterns]
        # With no reference to say otherwise, a pattern in the example is taken to be needed.
        # A strict reference means every range that it accepts; the last is only the example's own.
        first = 0 if not prober.has_reference else max(len(plain) - 1, 1) if prober.strict else 1
        chosen = next(filter(valid, plain[:first] + shaped + plain[first:]), None)
        if chosen and not chosen.pattern and not prober.strict and shaped:
            chosen = _pattern_that_the_op_needs(draft, name, chosen, list(filter(valid, shaped))) or chosen
        if chosen is None:
            chosen = param.but(pattern=functools.partial(fixed_values, tensor.tensor().clone()))
            draft.frozen.add(name)
        elif not inexact(tensor.dtype) and isinstance(chosen.high, int):
            exact = chosen.pattern in ("offsets", "lengths")
            sizes = [size for size in (chosen.high + 1, chosen.high)[exact:] if size in draft.slots().values()]
            draft.bounds |= {name: sizes[0]} if sizes else {}
        draft.tensors[name] = chosen


def _learn_strictness(draft: Draft) -> None:
    """Some plainly odd calls, to see whether the reference refuses any of them in its own words."""
    for name, tensor in draft.base.tensors.items() if draft.prober.has_reference else ():
        for shape, dtype in (((), tensor.dtype), ((*tensor.shape, 3), tensor.dtype), (tensor.shape, torch.bool)):
            draft.prober.ask(draft.base.with_inputs({name: Dense(shape, dtype)}))
        if isinstance(tensor, Dense) and inexact(tensor.dtype):
            draft.prober.ask(draft.drawn(name, draft.tensors[name], "nan"))


def _ignores_a_count(draft: Draft) -> bool:
    """Whether an integer that looks like a size can be anything for the reference, and not for the op."""
    base, prober = draft.base, draft.prober
    counts = {count for tensor in base.tensors.values() for count in (*tensor.shape, tensor.numel) if count > 3}
    for name, value in base.inputs.items():
        if type(value) is int and value in counts:
            calls = [base.with_inputs({name: other}) for other in (value // 2, 2 * value)]
            if all(map(prober.accepts, calls)) and not prober.handles(calls[0]):
                return True
    return False


def _pattern_that_the_op_needs(draft: Draft, name: str, plain: Tensor, shaped: list[Tensor]) -> Tensor | None:
    """A loose reference computes something for any values. The example's pattern stays if the op needs it."""

    def handles(param: Tensor) -> bool:
        return all(draft.prober.handles(draft.drawn(name, param, seed=seed)) for seed in (0, 12, 24))

    shaped = [param for param in shaped if draft.prober.stock or param.pattern not in _WEAK_PATTERNS]
    return next(filter(handles, shaped), None) if shaped and not handles(plain) else None


def _float_ranges(tensor: Dense) -> Iterator[dict[str, Any]]:
    yield {}
    values = widen(tensor.tensor())
    if values.is_complex() or not values.isfinite().all():
        return
    least, most = float(values.min()), float(values.max())
    for low, high in ((0, None), (None, 0), (-1, 1), (0, 1), (1, None), (least, most)):
        if (low is None or low <= least) and (high is None or most <= high):
            yield {"low": low, "high": high}


def _integer_range(draft: Draft, name: str, tensor: Dense) -> dict[str, Any]:
    prober, values, info = draft.prober, tensor.tensor(), torch.iinfo(tensor.dtype)
    least, most = int(values.long().min()), int(values.long().max())
    if not prober.has_reference:  # an index out of range would be our fault, so none is tried
        sizes = [size for size in draft.slots().values() if size > most and least >= 0]
        return {"low": min(least, 0) if least < 1 or sizes else 1, "high": min(sizes, default=most + 1) - 1}

    def with_value(value: int, position: int) -> Any:
        changed = values.clone(memory_format=torch.contiguous_format)
        changed.view(-1)[position] = value
        return draft.base.with_inputs({name: Dense.of(changed)})

    def allowed(value: int, position: int = -1) -> bool:
        return info.min <= value <= info.max and prober.accepts(with_value(value, position))

    far = min(most + FAR, info.max)
    if allowed(far):
        # Large integers overflow in ways that only a careful reference defines.
        high = min(info.max, 2**40) if prober.strict or info.bits == 8 else max(most, 100)
        high = high if allowed(high) else far
        if not prober.strict and info.bits > 8 and not prober.handles(with_value(high, -1)):
            high = min((size - 1 for size in draft.slots().values() if size > most), default=most)
        signed = least < 0 or (allowed(-high, 0) and prober.extends([with_value(-high, 0)])[0])
        # The least value of a type has no negation, which only a careful reference has thought of.
        lowest = info.min if prober.strict and high == info.max and allowed(info.min, 0) else max(-high, info.min)
        return {"low": lowest if signed else int(not allowed(0, 0)), "high": high}
    while far - most > 1:
        middle = (most + far) // 2
        most, far = (middle, far) if allowed(middle) else (most, middle)
    negative = allowed(-1, 0) and (least < 0 or prober.extends([with_value(-1, 0)])[0])
    return {
        "low": -1 if negative else next((low for low in (0, 1) if low == least or allowed(low, 0)), least),
        "high": most,
    }


def _patterns(tensor: Dense, sizes: set[int]) -> Iterator[dict[str, Any]]:
    """The patterns that the example's values have, the most telling first."""
    values = widen(tensor.tensor())
    if not values.dim() or values.shape[-1] < 2 or values.is_complex():
        return
    rising = bool((values.double().diff() >= 0).all())
    if not inexact(values):
        values = values.long()
        last, totals = int(values.flatten()[-1]), values.sum(-1).unique().tolist()
        if rising and not values[..., 0].any():
            if (values[..., -1] == last).all() and last in sizes and last != values.shape[-1] - 1:
                yield {"pattern": "offsets", "low": 0, "high": last}
            if not torch.equal(values, torch.arange(values.shape[-1]).expand_as(values)):
                yield {"pattern": "starts", "low": 0}
        if len(totals) == 1 and totals[0] in sizes and values.min() >= 0:
            yield {"pattern": "lengths", "low": 0, "high": totals[0]}
        if rising and (values.numel() > 3 or not values[..., 0].any()):
            yield {"pattern": "sorted"}
        if (values.sort(-1).values.diff() > 0).all():
            yield {"pattern": "unique", "low": 0}
        return
    if values.dim() > 1 and values.shape[-1] == values.shape[-2] and values.isfinite().all():
        if torch.allclose(values, values.mT, rtol=1e-3):
            yield {"pattern": "positive_definite"}
        yield from (
            {"pattern": name}
            for name, part in (("lower", torch.tril), ("upper", torch.triu))
            if torch.equal(part(values), values)
        )
    if values.shape[-1] % 4 == 0 and values.any() and ((values != 0).unflatten(-1, (-1, 4)).sum(-1) <= 2).all():
        yield {"pattern": "two_four"}
    if values.min() >= 0 and ((values.sum(-1) - 1).abs() < 1e-2).all():
        yield {"pattern": "probabilities"}
    if rising and values.numel() > 3 and values.dim() == 1:
        yield {"pattern": "sorted"}
