"""Which sizes move together, which only happen to be equal, and what values each may take."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from opcheck.case import Call, Dense
from opcheck.domain import Formula, Size, Tensor, batch
from opcheck.infer.draft import Draft, Slot
from opcheck.strategies.sizes import LONGEST
from opcheck.tensors import inexact

Group = tuple[Slot, ...]
MAX_SUBSETS = 150  # tried for one value, before its remaining slots are moved as one


def infer_sizes(draft: Draft) -> None:
    mover = _Mover(draft)
    groups: list[Group] = []
    stuck: list[Group] = []
    for value in sorted({*mover.slots.values()} - {1}):
        moved, rest = mover.partition(tuple(slot for slot, own in mover.slots.items() if own == value))
        groups += moved
        stuck += [rest] if rest else []
    ties = [dict.fromkeys(group, (1, 0)) for group in groups]
    for tie in mover.relate(ties, stuck) + mover.ones():
        _name_size(draft, mover.slots, tie)
    _link_bounds(draft)
    for name in list(draft.sizes):
        _limit(draft, draft.sizes[name])


Tie = dict[Slot, tuple[int, int]]  # each slot is scale * size + constant


class _Mover:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.slots = draft, draft.slots()

    def calls(self, changes: Mapping[Slot, int]) -> Iterator[Call]:
        """With those slots changed. Which slot bounds a tensor of indices is not known yet, so each way is given."""
        draft, slots = self.draft, self.slots | dict(changes)
        tensors = {
            name: param.but(*(slots[name, dim] for dim in range(len(param.dims))))
            for name, param in draft.tensors.items()
            if name not in draft.frozen
        }
        scalars = {name: value for (name, dim), value in changes.items() if dim is None}
        shifts = [
            sorted({slots[s] - bound for s, value in self.slots.items() if value == bound})
            for bound in draft.bounds.values()
        ]
        for shift in itertools.islice(itertools.product(*shifts), 4):
            bounded = {name: tensors[name].but(high=tensors[name].high + by) for name, by in zip(draft.bounds, shift)}  # type: ignore[operator]
            yield draft.call(tensors=tensors | bounded).with_inputs(scalars)

    def accepts(self, changes: Mapping[Slot, int]) -> bool:
        if not self.draft.prober.has_reference:
            return any(map(self.draft.prober.accepts, itertools.islice(self.calls(changes), 1 + self.exact_bounds)))
        return any(map(self.draft.prober.accepts, self.calls(changes)))

    @property
    def exact_bounds(self) -> bool:
        return any(self.draft.tensors[name].pattern in ("offsets", "lengths") for name in self.draft.bounds)

    def moves(self, group: Group, is_rest: bool = False) -> bool:
        value = self.slots[group[0]]
        # Never to 1, which broadcasting would let through.
        targets = [max(2 * value, 2), value // 2 if value % 2 == 0 and value > 3 else value - 1 if value > 2 else 3]
        answers = (self.accepts(dict.fromkeys(group, target)) for target in targets)
        whole = len(group) == list(self.slots.values()).count(value)
        prober = self.draft.prober
        if whole or (prober.has_reference and not prober.partial):
            return any(answers)
        # An op that checks nothing ignores the surplus of a longer tensor, so alone it must pass both ways.
        return all(answers) and (prober.has_reference or is_rest or self.reads_surplus(group, targets[0]))

    def reads_surplus(self, group: Group, target: int) -> bool:
        """Whether the result grows with the tensors, or depends on what they gain. A table's spare rows need not."""
        draft, ask = self.draft, self.draft.prober.ask
        if self.slots[group[0]] in draft.bounds.values() or any(dim is None for _, dim in group):
            return True
        grown, blanked = next(self.calls(dict.fromkeys(group, target))), {}
        for name, _ in group:
            if not isinstance(tensor := grown.tensors[name], Dense) or not inexact(tensor.dtype):
                return True
            old, values = tuple(map(slice, draft.base.tensors[name].shape)), torch.zeros_like(tensor.tensor())
            values[old] = tensor.tensor()[old]
            blanked[name] = tensor.with_values(values)
        answer = ask(grown)
        return answer.shapes != ask(draft.base).shapes or answer != ask(grown.with_inputs(blanked))

    def partition(self, slots: Group) -> tuple[list[Group], Group]:
        """The smallest sets that move on their own, and the slots left over."""
        groups: list[Group] = []
        subsets = itertools.chain.from_iterable(
            itertools.combinations(slots, count) for count in range(1, len(slots) + 1)
        )
        rest, tried = slots, 0
        for subset in itertools.islice(subsets, 20_000):
            if {*subset} <= {*rest} and tried < MAX_SUBSETS and subset != rest:
                tried += 1
                if self.moves(subset):
                    groups.append(subset)
                    rest = tuple(slot for slot in rest if slot not in subset)
        dims = tuple(slot for slot in rest if slot[1] is not None)
        for subset in dict.fromkeys(filter(None, (rest, dims))):
            if self.moves(subset, is_rest=True):
                return [*groups, subset], tuple(slot for slot in rest if slot not in subset)
        return groups, rest

    def relate(self, ties: list[Tie], stuck: list[Group]) -> list[Tie]:
        """Sizes that cannot move alone may move with others: in a fixed ratio, or a fixed distance apart."""
        stuck = [group for group in stuck if any(dim is not None for _, dim in group)]
        parts = [
            dict.fromkeys(part, (1, 0))
            for group in stuck
            for part in dict.fromkeys([group, *((slot,) for slot in group)])
        ]
        used: set[Slot] = set()
        combinations = (c for count in (2, 3, 4) for c in itertools.combinations(parts + ties, count))
        candidates = (
            c for c in combinations if c[0] in parts and sum(map(len, c)) == len({s for part in c for s in part})
        )
        for combination in itertools.islice(candidates, MAX_SUBSETS // 2):
            values = {slot: self.slots[slot] for part in combination for slot in part}
            if used & values.keys() or len({*values.values()}) == 1 or not all(values.values()):
                continue
            unit, least = math.gcd(*values.values()), min(values.values())
            for tie, size in (
                ({s: (v // unit, 0) for s, v in values.items()}, unit),
                ({s: (1, v - least) for s, v in values.items()}, least),
            ):
                if self.accepts({slot: scale * 2 * size + constant for slot, (scale, constant) in tie.items()}):
                    ties = [*(other for other in ties if other not in combination), tie]
                    used |= values.keys()
                    break
        return ties

    def ones(self) -> list[Tie]:
        """Dimensions of size 1 broadcast against each other, so each must still move once the earlier ones have."""
        ones = tuple(slot for slot, value in self.slots.items() if value == 1)
        found, _ = self.partition(ones) if ones else ([], ())
        tensors = self.draft.base.tensors
        found.sort(key=lambda group: -max(tensors[name].numel for name, _ in group))
        ties: list[Tie] = []
        grown: dict[Slot, int] = {}
        for group, value in zip(found, itertools.count(3, 2)):
            call = next(self.calls(changes := grown | dict.fromkeys(group, value)))
            largest = any(tensors[name].numel == max(t.numel for t in tensors.values()) for name, _ in group)
            if self.accepts(changes) and ((largest and not ties) or self.draft.prober.extends([call])[0]):
                ties.append(dict.fromkeys(group, (1, 0)))
                grown = changes
        return ties


def _name_size(draft: Draft, slots: Mapping[Slot, int], tie: Tie) -> None:
    first = min(tie, key=lambda slot: (tie[slot], slot[1] is None))
    if all(dim is None for _, dim in tie) and slots[first] not in draft.bounds.values():
        return  # an integer that no tensor follows is a plain choice
    label = re.sub(r"\W+", "_", first[0]).strip("_") + ("" if first[1] is None else f"_{first[1]}")
    label += "_" * sum(name.rstrip("_") == label for name in draft.sizes)
    size = draft.sizes[label] = Size(label, example=(slots[first] - tie[first][1]) // tie[first][0])
    for (name, dim), (scale, constant) in tie.items():
        formula = Formula((size,), scale, constant)
        if dim is None:
            draft.scalars[name] = formula
        else:
            dims = draft.tensors[name].dims
            draft.tensors[name] = draft.tensors[name].but(*dims[:dim], formula, *dims[dim + 1 :])


def _link_bounds(draft: Draft) -> None:
    """A tensor's largest value follows a size if it may grow with that size."""
    for name, bound in draft.bounds.items():
        param = draft.tensors[name]
        assert isinstance(param.high, int)
        plain = {size.name: size.plain for size in draft.sizes.values()}
        formulas = [*(dim for other in draft.tensors.values() for dim in other.dims), *draft.scalars.values()]
        candidates = [
            f for f in dict.fromkeys(formulas) if isinstance(f, Formula) and f.factors and f.value(plain) == bound
        ]
        for formula in sorted(candidates, key=lambda formula: formula in param.dims):
            linked, size = param.but(high=formula + (param.high - bound)), formula.factors[0]
            # With other tensors that it bounds not linked yet, growing is the one safe direction.
            grown = {size.name: 2 * (size.plain or 1)}
            if draft.prober.accepts(draft.call(grown, {name: linked}, kind="constant")):
                draft.tensors[name] = linked
                break
        else:
            for size in (size for formula in candidates for size in formula.factors if not draft.prober.has_reference):
                draft.replace_size(replace(size, min=size.plain or 0))
    used = {size for param in draft.tensors.values() for formula in param.formulas for size in formula.factors}
    for name, scalar in list(draft.scalars.items()):
        if isinstance(scalar, Formula) and scalar.factors[0] not in used:
            del draft.scalars[name]
            draft.sizes.pop(scalar.factors[0].name, None)


def _limit(draft: Draft, size: Size) -> None:
    value = size.plain or 0

    def accepts(target: int, others: bool = False) -> bool:
        # `others` lowers every size together, since one may have to stay below another.
        lowered = {
            name: min(other.plain or 0, other.nearest(max(target, 1)))
            for name, other in draft.sizes.items()
            if others and other.plain
        }
        return target >= size.min and draft.prober.accepts(draft.call(lowered | {size.name: target}), guessing=False)

    steps = [step for step in range(1, value + 1) if value % step == 0] or [1]
    step = next((s for s in steps if accepts(value + s) or (value - s > 1 and accepts(value - s))), steps[-1])
    limited = replace(size, multiple_of=step, min=size.min or (0 if not value or accepts(0) or accepts(0, True) else 1))
    if (
        value > 1
        and not value & (value - 1)
        and accepts(2 * value)
        and not any(accepts(value // 2 * n) for n in (3, 5, 6, 7))
    ):
        powers = [2**n for n in range(14) if 2**n > 2 * value or accepts(2**n)]
        limited = replace(size, choices=sorted({value, *powers}))
    draft.replace_size(replace(limited, max=_affordable(draft, limited)))


def _affordable(draft: Draft, size: Size) -> int | None:
    """A cap for a size in which the work is quadratic, or is a Python loop."""
    small, large = (draft.prober.ask(draft.call({size.name: size.nearest(value)}), measure=True) for value in (64, 128))
    if not (small.steps and large.steps) or size.choices:
        return None
    loop = (large.steps - small.steps) / 64
    cap = 260 if large.peak > 3 * small.peak else int(1200 / loop) if loop > 0 else LONGEST
    return max(cap, 140, size.plain or 0) if cap < LONGEST else None


def infer_batch(draft: Draft) -> None:
    """Whether the leading dimension may be left out, and whether more may come before it."""
    tensors = {name: param for name, param in draft.tensors.items() if param.dims and name not in draft.frozen}
    if not tensors:
        return
    rank = max(len(param.dims) for param in tensors.values())
    leading = [tuple(n for n, p in tensors.items() if p.dims[0] == param.dims[0]) for param in tensors.values()]
    widest = [tuple(n for n, p in tensors.items() if len(p.dims) == rank), tuple(tensors), (next(iter(tensors)),)]
    ranked = [tuple(n for n in names if len(tensors[n].dims) == len(tensors[names[0]].dims)) for names in leading]
    first = next(iter(tensors))
    for names in dict.fromkeys(group for group in [*leading, *ranked, *widest] if first in group):
        extra = [dims for dims in (batch(2), batch(1)) if len(dims) + rank <= 5]
        if any(_try_batch(draft, names, dims) for dims in extra):
            break
    lead = tensors[first].dims[0]
    if len(lead.factors) == 1 and lead == Formula.of(size := lead.factors[0]):
        places = [
            (name, i) for name, p in tensors.items() for i, formula in enumerate(p.formulas) if size in formula.factors
        ]
        sparse = any(type(tensors[name]) is not Tensor and len(tensors[name].dims) < 3 for name, _ in places)
        scalar = any(isinstance(f, Formula) and size in f.factors for f in draft.scalars.values())
        if not (sparse or scalar or any(i for _, i in places)) and _other_rank(
            draft, draft.call({size.name: None}), lower=True
        ):
            draft.replace_size(replace(size, optional=True))


def _try_batch(draft: Draft, names: Sequence[str], dims: tuple[Size, ...]) -> bool:
    tensors = {name: draft.tensors[name].but(*dims, *draft.tensors[name].dims) for name in names}
    # Sizes unlike any in the example, so that nothing lines up by chance.
    unusual = [value for value in (3, 5, 7, 11, 13, 17, 19) if value not in draft.slots().values()] or [23, 29]
    trials = [
        {size.name: unusual[i % len(unusual)] if i < count else None for i, size in enumerate(dims)}
        for count in range(len(dims), 0, -1)
    ]
    if not all(_other_rank(draft, draft.call(sizes, tensors)) for sizes in trials):
        return False
    empty = draft.call({size.name: None if index else 0 for index, size in enumerate(dims)}, tensors)
    dims = tuple(replace(size, min=0 if draft.prober.accepts(empty, guessing=False) else 1) for size in dims)
    draft.tensors |= {name: draft.tensors[name].but(*dims, *draft.tensors[name].dims) for name in names}
    draft.sizes |= {size.name: size for size in dims}
    return True


def _other_rank(draft: Draft, call: Call, lower: bool = False) -> bool:
    """A loose reference takes any rank by nature, so there an op that raises has merely stated its own."""
    prober = draft.prober
    if not prober.accepts(call):
        return False
    if not prober.loose:
        return True
    if prober.refuses(call) or ((lower or prober.stock) and not prober.handles(call)):
        note = "Some ranks that the reference accepts were left out, since the op does not take them."
        draft.notes += [note] * (note not in draft.notes)
        return False
    return True
