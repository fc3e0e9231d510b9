"""What the examples' sizes show beyond what the reference demands. Each is kept, unless the op does without it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opcheck.case import Call
from opcheck.domain import Formula, Size, ceil_div, with_sizes
from opcheck.infer.draft import Draft, Loosening
from opcheck.infer.probes import Handling
from opcheck.infer.slots import Role, Slot, Slots

TILES = tuple(2**power for power in range(4, 14))
AMPLE, MOST_ROOM = 16, 2**14  # times the example's, and elements
LEAST_GROUP = 4  # elements that share a scale

Place = tuple[str, int | str]  # an argument, and a dimension from the end, "high", or "" for the argument itself


def is_a_tile(value: Any) -> bool:
    """A block or a group, that is. Chance seldom gives an integer argument such a value."""
    return type(value) is int and value in TILES


def keep_equal_axes(draft: Draft, slots: Slots) -> None:
    """The same axis of q, k and v has one size. Two matrices, or a square one, often have equal sizes by chance."""
    targets: set[str] = set()
    for group in slots.twins(slots.of_role(Role.DIMENSION)):
        first, *rest = [slot for slot in group if len(draft.tensors[slot.argument].dims) > 2] or [group[0]]
        for slot in rest:
            one, other = (draft.tensors[each.argument].dims[each.dim] for each in (first, slot))
            if len(one.sizes) == len(other.sizes) == 1 and one != other == one.with_sizes(
                {one.sizes[0].name: other.sizes[0]}
            ):
                if other.sizes[0].name not in targets:
                    targets.add(one.sizes[0].name)
                    _merge(draft, one.sizes[0], other.sizes[0], slot, first)


def _axis(slot: Slot) -> str:
    return f"{slot.argument}.shape[{slot.dim}]"


def _merge(draft: Draft, kept: Size, gone: Size, slot: Slot, partner: Slot) -> None:
    places = [place for place, formula in _formulas(draft).items() if gone in formula.sizes]
    if any(kept in _formulas(draft)[place].sizes for place in places):
        return
    _substitute(draft, places, gone.name, kept)
    del draft.sizes[gone.name]

    def apply(looser: Draft) -> None:
        looser.sizes[gone.name] = size = replace(looser.sizes[kept.name], name=gone.name, optional=False)
        _substitute(looser, places, kept.name, size)

    def witnesses(looser: Draft) -> list[Call]:
        # An op that takes one tensor's size for all reads past a shorter one, or gives the wrong shape.
        size = looser.sizes[kept.name]
        longer = size.nearest(2 * (size.plain or 1))
        other = longer if longer != size.plain else size.nearest(longer // 2)
        return [looser.call({name: other}) for name in (gone.name, kept.name)]

    least = Handling.WRONG if slot.dim else Handling.RIGHT  # one batch for all is never chance
    draft.loosenings.append(Loosening(_axis(slot), f"equal to {_axis(partner)}", apply, witnesses, least))


def _formulas(draft: Draft) -> dict[Place, Formula]:
    found: dict[Place, Formula] = {
        (name, ""): each for name, each in draft.scalars.items() if isinstance(each, Formula)
    }
    for name, param in draft.tensors.items():
        found |= {(name, index - len(param.dims)): dim for index, dim in enumerate(param.dims)}
        found |= {(name, "high"): param.high} if isinstance(param.high, Formula) else {}
    return found


def _rewrite(draft: Draft, places: list[Place], change: Callable[[Formula], Formula]) -> None:
    formulas = _formulas(draft)
    for name, where in places:
        formula = change(formulas[name, where])
        if not where:
            draft.scalars[name] = formula
        elif where == "high":
            draft.tensors[name] = draft.tensors[name].but(high=formula)
        else:
            dims = [*draft.tensors[name].dims]
            dims[int(where)] = formula
            draft.tensors[name] = draft.tensors[name].but(*dims)


def _substitute(draft: Draft, places: list[Place], name: str, size: Size) -> None:
    _rewrite(draft, places, lambda formula: with_sizes(formula, {name: size}))


def _in_words(place: Place) -> str:
    return f"{place[0]}.shape[{place[1]}]" if isinstance(place[1], int) else place[0]


def keep_the_room(draft: Draft, size: Size) -> None:
    """A size that only an output buffer has is a capacity. The op may need more of it than the reference does."""
    places = [place for place, formula in _formulas(draft).items() if size in formula.sizes]
    is_a_length = all(name in draft.prober.mutated and len(draft.tensors[name].dims) == 1 for name, _ in places)
    has_inputs = draft.tensors.keys() - {*draft.prober.mutated}
    if has_inputs and len(places) == 1 and is_a_length and not size.choices and (room := size.plain or 0) > 1:
        # How much the other sizes call for is unknown, so they get plenty if the op takes that.
        if AMPLE * room <= MOST_ROOM and draft.prober.is_right(draft.call({size.name: AMPLE * room})):
            room *= AMPLE
        draft.replace_size(replace(size, min=room, example=room, max=None))


def keep_a_size_of_one(draft: Draft, size: Size) -> None:
    """A batch of one is plain test data. Any other 1 may be meant, as one token or one head of keys is."""
    if size.plain != 1 or size.choices:
        return
    formulas = _formulas(draft)
    places = [place for place, formula in formulas.items() if size in formula.sizes and place[1] != "high"]
    tensors = draft.example.call.tensors
    is_batch = all(name in tensors and where == -len(tensors[name].shape) for name, where in places)
    if not places or (is_batch and any(tensors[name].numel > 1 for name, _ in places)):
        return
    draft.replace_size(replace(size, choices=(1,)))
    place = min(places, key=lambda each: len(formulas[each].sizes))
    rest = replace(formulas[place], factors=tuple(each for each in formulas[place].factors if each != size))
    partner = next((other for other, formula in formulas.items() if formula == rest and rest.factors), None)
    predicate = f"equal to {_in_words(partner)}" if partner else str(formulas[place].value(draft.example_sizes))

    def witnesses(looser: Draft) -> list[Call]:
        return [looser.call({size.name: size.nearest(2)})]

    # An op whose result grows as the reference's does has shown that it knows the size.
    before, after = (draft.prober.ask(draft.call({size.name: each})) for each in (1, size.nearest(2)))
    is_a_buffer = all(name in draft.prober.mutated for name, _ in places)  # which grows whatever the op does
    knows_it = (before.shapes != after.shapes and not is_a_buffer) or _is_right_one_to_one(draft, size, place[1])
    least = Handling.WRONG if knows_it else Handling.RIGHT
    draft.loosenings.append(Loosening(_in_words(place), predicate, _without_choices(size), witnesses, least))


def _is_right_one_to_one(draft: Draft, size: Size, axis: int | str) -> bool:
    """So has one that is right with 2 on that axis of each tensor, as with two heads of keys for two of queries."""
    on_the_axis = [formula for (_, where), formula in _formulas(draft).items() if where == axis]
    sizes = {
        other.name: other.nearest(1 if size in formula.sizes else 2)
        for formula in on_the_axis
        for other in formula.sizes
        if other != size and other.plain
    }
    return bool(sizes) and draft.prober.is_right(draft.call(sizes | {size.name: size.nearest(2)}))


def _without_choices(size: Size) -> Callable[[Draft], None]:
    return lambda looser: looser.replace_size(replace(looser.sizes[size.name], choices=()))


def keep_a_power_of_two(draft: Draft, size: Size) -> None:
    """For an integer argument such as a block size, unless it only repeats a dimension."""
    places = [place for place, formula in _formulas(draft).items() if formula == Formula.of(size)]
    values = size.plain, draft.example_sizes[size.name]
    if size.choices or not places or any(where for _, where in places) or not all(map(is_a_tile, values)):
        return
    draft.replace_size(replace(size, choices=[each for each in TILES if size.allows(each) and each <= 8 * max(values)]))  # type: ignore[type-var, operator]

    def witnesses(looser: Draft) -> list[Call]:
        plain = size.plain or 0
        return [looser.call({size.name: size.nearest(each)}) for each in (plain + 1, 3 * plain // 4, 3, 1)]

    draft.loosenings.append(Loosening(places[0][0], "a power of two from 16 up", _without_choices(size), witnesses))


def keep_whole_groups(draft: Draft, size: Size) -> None:
    """With a scale for each 128 columns, the example shows whole groups. The reference may take a last, short one."""
    uses = {place: formula for place, formula in _formulas(draft).items() if size in formula.sizes}
    group = max((formula.scale for formula in uses.values()), default=0)
    # Beside the columns and the scales, there may be the words that the columns are packed into.
    are_parts = all(each == each.scale * size and group % each.scale == 0 for each in uses.values())
    is_grouped = are_parts and Formula.of(size) in uses.values() and all(where != "high" for _, where in uses)
    if not (is_grouped and group >= LEAST_GROUP and size.plain and draft.prober.has_reference):
        return
    name, where = next(place for place, formula in uses.items() if formula.scale == group)
    label = f"{name}_{len(draft.example.call.tensors[name].shape) + int(where)}" if where else name

    def apply(looser: Draft) -> None:
        count = looser.sizes[size.name]
        most = count.most and group * count.most
        whole = looser.sizes[label] = Size(label, example=group * (count.plain or 1), min=min(count.least, 1), max=most)
        looser.example_sizes[label] = group * (looser.example_sizes[size.name] or 0)

        def in_wholes(formula: Formula) -> Formula:
            return Formula.of(whole) if formula.scale == group else ceil_div(whole, group // formula.scale)

        _rewrite(looser, [*uses], in_wholes)

    def witnesses(looser: Draft) -> list[Call]:
        return [looser.call({label: (looser.sizes[label].plain or 0) - 1})]

    if label.isidentifier() and label not in draft.sizes and not draft.sizes[size.name].choices:
        predicate = f"a multiple of {group}"
        draft.loosenings.append(Loosening(_in_words((name, where)), predicate, apply, witnesses, Handling.WRONG))
