"""A smaller stand-in for a large example, on which the reference can be asked many questions. The op never sees it."""

from __future__ import annotations

from opcheck.infer.draft import Draft
from opcheck.infer.slots import Role, Slot, Slots

LARGE = 2**14  # elements of one tensor
HUGE = 2**24  # no probe makes a tensor that is larger, unless the example has one
LEAST = 16


def cut_for_probing(draft: Draft) -> Slots:
    slots, prober = Slots(draft), draft.prober
    # Sizes that are equal stay equal. Without a reference the op must answer, and may mind any size.
    values = (
        sorted({*slots.real.values()}, reverse=True)
        if prober.has_reference or slots.elements(slots.real) > HUGE
        else []
    )
    cuts: dict[int, int] = {}
    for value in values:
        if slots.elements(_with(slots, cuts)) > LARGE and (target := _target(slots, value, cuts)) < value:
            cuts[value] = target
    if cuts and not _is_accepted(slots, cuts):
        wanted, cuts = cuts, {}
        for value, target in wanted.items():
            if _is_accepted(slots, cuts | {value: target}):
                cuts[value] = target
    # A size that cannot grow alone is tied to another, and the reference has only let its cut pass unnoticed.
    for value in [*cuts]:
        grown = _with(slots, cuts | {value: 2 * value})
        if slots.elements(grown) <= HUGE and not prober.ask(slots.call(grown)).accepted:
            del cuts[value]
    if cuts and not _is_accepted(slots, cuts):  # one cut may have needed another
        cuts = {}
    slots.base = _with(slots, cuts)
    prober.try_the_cpu(slots.call(slots.base) if cuts else draft.example.call)
    return slots


def _is_accepted(slots: Slots, cuts: dict[int, int]) -> bool:
    """Not by a lucky draw: a start that fits the cut table may no longer do so once a length is added to it."""
    ask, numbers = slots.draft.prober.ask, _with(slots, cuts)
    if not ask(slots.call(numbers)).accepted:
        return False
    tensors = slots.draft.free_tensors.items()
    highest = {name: param.high for name, param in tensors if type(param.high) is int and not param.pattern}
    if not highest or ask(slots.call(numbers, highest)).accepted:
        return True
    return not ask(slots.call(slots.real, highest)).accepted  # then the cut is not what the reference minds


def _with(slots: Slots, cuts: dict[int, int]) -> dict[Slot, int]:
    return {slot: cuts.get(value, value) for slot, value in slots.real.items()}


def _target(slots: Slots, value: int, cuts: dict[int, int]) -> int:
    """Unlike every other size, and above each integer of the example that it may be the bound of."""
    totals = {slot.argument for slot in slots.of_role(Role.TOTAL)}
    highs = [
        param.high for name, param in slots.draft.tensors.items() if type(param.high) is int and name not in totals
    ]
    target = max([LEAST, *(min(high + 1, value) for high in highs if high <= value)])
    target = -(-target // 8) * 8
    while target in {*slots.real.values(), *cuts.values()} and target < value:
        target += 8
    return target
