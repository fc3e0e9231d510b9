"""Which numbers of the example move together, and which only happen to be equal.

A move is a set of slots that can be multiplied together. It takes more than the reference's consent, since a short
reference ignores the surplus of a longer tensor: the result has to depend on what each slot has gained. Each move
becomes a size, and a slot that is in two moves becomes their product, as heads are groups times key heads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from opcheck.case import Call, Dense
from opcheck.infer.cut import HUGE
from opcheck.infer.draft import Draft
from opcheck.infer.probes import Answer, Handling
from opcheck.infer.slots import Numbers, Role, Slot, Slots
from opcheck.support.tensors import inexact, widen

Move = dict[Slot, int]  # for each slot, the part of its value that stays when the rest is multiplied
Group = tuple[Slot, ...]

FACTOR = 3  # doubling would leave the key heads a divisor of the heads by chance
MAX_SUBSETS = 120  # tried among the slots of one value
MAX_RELATIONS = 150  # tried between slots of different values
LARGE_FOR_THE_OP = 2**21  # elements; up to here the op is asked near the example's sizes, which it is known to take


def find_moves(draft: Draft, slots: Slots) -> list[Move]:
    finder = _Finder(draft, slots)
    for value, equals in sorted(finder.by_value(finder.movable).items(), reverse=True):
        finder.partition(equals, value)
    finder.split_off_groups()
    finder.rejoin()
    finder.relate()
    finder.double()
    finder.separate()
    finder.multiply()
    finder.attach_ignored()
    finder.attach_bounds()
    return finder.moves


class _Finder:
    def __init__(self, draft: Draft, slots: Slots) -> None:
        self.draft, self.slots, self.prober = draft, slots, draft.prober
        self.base = dict(slots.base)
        self.movable = slots.of_role(Role.DIMENSION, Role.SCALAR)
        self.moves: list[Move] = []
        self.tried: set[frozenset[tuple[Slot, int]]] = set()

    def count(self, slot: Slot) -> int:
        return self.slots.base[slot] - self.slots.surplus(slot)

    def by_value(self, slots: Collection[Slot]) -> dict[int, list[Slot]]:
        found: dict[int, list[Slot]] = {}
        for slot in slots:
            found.setdefault(self.count(slot), []).append(slot)
        return found

    @property
    def stuck(self) -> list[Slot]:
        return [slot for slot in self.movable if not any(slot in move for move in self.moves)]

    def as_move(self, slots: Collection[Slot]) -> Move:
        return {slot: self.slots.surplus(slot) for slot in slots}

    # The search.

    def partition(self, equals: Sequence[Slot], value: int) -> None:
        """Split the slots of one value into the smallest sets that move on their own."""
        rest, budget = list(equals), MAX_SUBSETS
        while rest:
            for subset in self._subsets(rest, keep_twins=value < 2):
                budget -= 1
                if budget > 0 and self.attempt(self.as_move(subset), subset):
                    rest = [slot for slot in rest if slot not in subset]
                    break
            else:
                # Where all stay equal, as in the example, it is enough that the result depends on one of them.
                self.attempt(self.as_move(rest), rest, any_is_enough=True)
                return

    def _subsets(self, slots: Sequence[Slot], keep_twins: bool) -> list[Group]:
        """The proper subsets that are worth a probe, the smallest first."""
        groups = self.slots.twins(slots)
        found = [sum(some, ()) for count in (1, 2, 3) for some in itertools.combinations(groups, count)]
        found += [tuple(slot for slot in slots if slot not in group) for group in groups]
        if not keep_twins:
            found += [
                some
                for count in (1, 2)
                for some in itertools.combinations(slots, count)
                if count == 1 or len(slots) < 7
            ]
        distinct = {frozenset(subset): subset for subset in found if 0 < len(subset) < len(slots)}
        return sorted(distinct.values(), key=len)

    def split_off_groups(self) -> None:
        """One of three twins may be a multiple of the others, as the heads of v and of its gates are of q's and k's."""
        for move in [*self.moves]:
            own = [slot for slot in move if slot in self.movable]
            for twins in (group for group in self.slots.twins(own) if len(group) == 3 < len(own)):
                for pair in itertools.combinations(twins, 2):
                    rest = [slot for slot in own if slot not in pair]
                    if self.attempt(self.as_move(rest), rest):
                        break

    def rejoin(self) -> None:
        """Two slots stay together if a bound follows only both, as lengths do the page size of keys and of values.

        So do twins if it follows each alone, or it would be taken for their product.
        """
        for one, other in itertools.combinations(self.moves, 2) if self.slots.of_role(Role.BOUND) else ():
            own = [slot for slot in (*one, *other) if slot in self.movable]
            if one in self.moves and other in self.moves and len(self.by_value(own)) == 1:
                both = self._with_followers(self.as_move(own), FACTOR)
                share_a_bound = one.keys() & other.keys() - {*own} and len(self.slots.twins(own)) == 1
                if both and (both.keys() - one.keys() - other.keys() or share_a_bound):
                    self.moves.remove(other)
                    one |= other | both

    def multiply(self) -> None:
        """A length that is the product of two integer arguments stays that, unless the op does without."""
        for pair in itertools.combinations(self.slots.of_role(Role.SCALAR), 2):
            product = math.prod(self.slots.real[slot] for slot in pair)
            if any(move.keys() & {*pair} and len(move) > 1 for move in self.moves):
                continue
            lengths = (move for move in self.moves if all(self._is_a_length_of(slot, product) for slot in move))
            if (move := next(lengths, None)) and self._handling(move) is not Handling.RIGHT:
                both = [move | {slot: 0} for slot in pair]
                if not any(self._handling(each).fails for each in both):
                    self.moves = [each for each in self.moves if each != move and each.keys().isdisjoint(pair)] + both

    def _is_a_length_of(self, slot: Slot, length: int) -> bool:
        return slot.role is Role.DIMENSION and self.slots.real[slot] == length

    def relate(self) -> None:
        """A slot that cannot move alone may move with others: in a fixed ratio, or a fixed distance apart."""
        budget = MAX_RELATIONS
        for partners in (1, 2):
            found = True
            while found:
                found = False
                for move, new in self._relations(partners):
                    if self._key(move) not in self.tried:
                        budget -= 1
                        if budget < 0:
                            return
                        if found := self.attempt(move, new):
                            break

    def _relations(self, partners: int) -> Iterator[tuple[Move, list[Slot]]]:
        stuck = [slot for slot in self.stuck if self.count(slot)]
        groups = [
            group
            for equals in self.by_value(stuck).values()
            for group in [tuple(equals), *self._subsets(equals, keep_twins=True)]
        ]
        pieces = [
            tuple(equals)
            for move in self.moves
            for equals in self.by_value([slot for slot in move if slot in self.movable]).values()
        ]
        candidates = []
        for group in groups:
            for others in itertools.combinations(dict.fromkeys([*groups, *pieces]), partners):
                members = [*group, *itertools.chain(*others)]
                if len({*members}) == len(members) and any(slot.role is Role.DIMENSION for slot in members):
                    candidates.append(members)
        # Sizes in a small ratio are the likeliest to be related.
        for members in sorted(candidates, key=self._spread):
            counts, new = [self.count(slot) for slot in members], [slot for slot in members if slot in stuck]
            if math.gcd(*counts) > 1 or min(counts) == 1:
                yield self.as_move(members), new
            if 0 < max(counts) - min(counts) <= 2 and len(new) == len(members):
                yield {slot: self.base[slot] - min(counts) for slot in members}, new

    def _spread(self, slots: Sequence[Slot]) -> tuple[bool, float]:
        counts = [max(self.count(slot), 1) for slot in slots]
        return min(counts) == 1, max(counts) / min(counts)

    def double(self) -> None:
        """For an op on powers of two, which takes no other factor."""
        for value, equals in self.by_value(self.movable).items():
            if value > 1 and {*equals} <= {*self.stuck}:
                self.attempt(self.as_move(equals), equals, any_is_enough=True, factor=2)

    def separate(self) -> None:
        """A slot may have needed another to grow with it only to stay the smaller, as k does the number of experts."""
        for inner, outer in itertools.permutations(self.moves, 2):
            own = [slot for slot in inner if slot in self.movable]
            if {*own} < {slot for slot in outer if slot in self.movable} and len(self.by_value(own)) == 1:
                if self.prober.accepts(self.slots.call(self.slots.base | {s: self.slots.base[s] + 1 for s in own})):
                    for slot in inner:
                        outer.pop(slot, None)

    def attach_ignored(self) -> None:
        """The reference may ignore an output buffer or a count, which the op needs to be right. So the op is asked."""
        ignored = [slot for slot in self.stuck if self.count(slot) > 1 and self._can_grow_alone(slot)]
        for move in self.moves:
            related = [slot for slot in ignored if self._may_follow(slot, move)][:4]
            if not related or all(slot.role is Role.SCALAR for slot in move):
                continue
            choices = [some for count in range(len(related) + 1) for some in itertools.combinations(related, count)]
            right = (some for some in choices if self._handling(move | self.as_move(some)) is Handling.RIGHT)
            counts = {self.count(slot) for slot in move if slot in self.movable}
            move |= self.as_move(next(right, [slot for slot in related if self.count(slot) in counts]))

    def attach_bounds(self) -> None:
        """Where the reference takes values past a size, nothing else would keep them within it once that shrinks."""
        for slot in self.slots.of_role(Role.BOUND):
            if self.slots.bounds[slot.argument].saturates and not any(slot in move for move in self.moves):
                equals = {each for each in self.movable if self.slots.base[each] == self.slots.base[slot]}
                if move := next((move for move in self.moves if equals & move.keys()), None):
                    move[slot] = 0

    def _can_grow_alone(self, slot: Slot) -> bool:
        return self.prober.has_reference and self.prober.accepts(self.slots.call(_grown(self.slots.base, {slot: 0}, 2)))

    def _may_follow(self, slot: Slot, move: Move) -> bool:
        for other in move:
            small, large = sorted((self.slots.real[slot], self.slots.real[other]))
            if (
                other in self.movable
                and small
                and large % small == 0
                and large <= (8 if slot.role is Role.DIMENSION else 1) * small
            ):
                return True
            if slot.role is Role.SCALAR and other.role is Role.DIMENSION:  # a number of elements, or of rows
                shape = self.draft.example.call.tensors[other.argument].shape
                spans = (shape[a:b] for a in range(other.dim + 1) for b in range(other.dim + 1, len(shape) + 1))
                if self.slots.real[slot] in map(math.prod, spans):
                    return True
        return False

    # One candidate.

    def _key(self, move: Move) -> frozenset[tuple[Slot, int]]:
        return frozenset(move.items())

    def attempt(self, move: Move, new: Collection[Slot], any_is_enough: bool = False, factor: int = FACTOR) -> bool:
        """Add a move, with the bounds and totals that follow it, if there is evidence for it."""
        if self._key(move) in self.tried and not any_is_enough:
            return False
        self.tried.add(self._key(move))
        has_ones = any(self.count(slot) < 2 for slot in move)
        if has_ones:  # each by another factor, since dimensions of 1 broadcast against each other
            factor += 2 * sum(self.base[slot] != self.slots.base[slot] for slot in self.base)
        full = self._with_followers(move, factor)
        if full is None or not self._gains_matter(full, new, factor, any_is_enough):
            return False
        if not (has_ones or self.prober.has_reference or self._rest_can_grow_too(full)):
            return False
        if self._leaves_a_length_behind(full) and self._handling(full).gives_no_result:
            return False
        if has_ones:
            self.base |= {
                slot: value for slot, value in _grown(self.base, full, factor).items() if self.count(slot) < 2
            }
        self.moves.append(full)
        return True

    def _leaves_a_length_behind(self, move: Move) -> bool:
        """Offsets may end at the length of several tensors. A reference's slices stop at the end of a shorter one."""
        totals = {self.base[slot] for slot in move if slot.role is Role.TOTAL}
        return any(self.base[slot] in totals and slot not in move for slot in self.slots.of_role(Role.DIMENSION))

    def _call(self, move: Move, factor: int) -> Call:
        lows = {slot.argument: self.base[slot] for slot in move if slot.role is Role.BOUND}
        return self.slots.call(_grown(self.base, move, factor), lows)

    def _with_followers(self, move: Move, factor: int) -> Move | None:
        if self.slots.elements(_grown(self.base, move, factor)) > max(2 * HUGE, self.slots.elements(self.base)):
            return None
        full = dict(move)
        for slot in self.slots.of_role(Role.BOUND):
            if self.slots.bounds[slot.argument].is_guessed:
                # Any of the sizes that equal it may be the true bound, so they all stay equal.
                equals = {s for s in self.movable if self.base[s] == self.base[slot] and s.argument != slot.argument}
                if equals & move.keys() and not equals <= move.keys():
                    return None
                full |= {slot: 0} if equals and equals <= move.keys() else {}
        totals = [t for t in self.slots.of_role(Role.TOTAL) if any(self.base[s] == self.base[t] for s in move)]
        for some in (some for count in range(len(totals), -1, -1) for some in itertools.combinations(totals, count)):
            with_totals = full | dict.fromkeys(some, 0)
            if self._leaves_a_size_for(set(totals) - {*some}, move) and self._accepts(with_totals, factor, some):
                full = with_totals
                break
        else:
            return None
        for slot in self.slots.of_role(Role.BOUND):
            bound = self.slots.bounds[slot.argument]
            if not bound.is_guessed and self._accepts(full | {slot: 0}, factor, [slot] * bound.saturates):
                full[slot] = 0
        return full

    def _leaves_a_size_for(self, totals: Collection[Slot], move: Move) -> bool:
        others = {self.base[slot] for slot in self.movable if slot not in move}
        return all(self.base[total] in others for total in totals)

    def _accepts(self, move: Move, factor: int, must_matter: Sequence[Slot] = ()) -> bool:
        call = self._call(move, factor)
        if not self.prober.has_reference and not self.prober.accepts(call):
            return False
        cropped = [self.slots.cropped(call, slot, self.base[slot]) for slot in must_matter]
        answer = self.prober.ask(call, *filter(None, cropped))
        return answer.accepted and not any(answer.same)

    def _gains_matter(self, move: Move, new: Collection[Slot], factor: int, any_is_enough: bool) -> bool:
        if any(slot.role is Role.BOUND and self.slots.bounds[slot.argument].is_guessed for slot in move):
            return True  # cropping the table would leave indices out of range
        call = self._call(move, factor)

        def matters(slot: Slot) -> bool:
            cropped = self.slots.cropped(call, slot, self.base[slot])
            if cropped is None:
                return True
            if (answer := self.prober.ask(call, cropped)).same != (True,):
                return not self._only_pads_the_result(slot, call, answer)
            # A reference leaves the end of each row as it is only if it was written to, as for a partial rotation.
            return self._is_width_of_what_is_written(slot, call) and self._handling(move) >= Handling.WRONG

        return (any if any_is_enough else all)(map(matters, new))

    def _only_pads_the_result(self, slot: Slot, call: Call, answer: Answer) -> bool:
        """As where it begins as `zeros_like(v)`. The tensor's first values count, and those it has gained do not."""
        tensor = call.tensors.get(slot.argument)
        if not (slot.role is Role.DIMENSION and isinstance(tensor, Dense) and inexact(tensor.dtype)):
            return False
        if not self.prober.has_reference or tensor.shape not in answer.shapes or slot.argument in self.prober.mutated:
            return False
        had, gained = widen(tensor.tensor()).tensor_split([self.base[slot]], slot.dim)
        halved = (torch.cat(parts, slot.dim) for parts in ((had / 2, gained), (had, gained / 2)))
        others = (call.with_inputs({slot.argument: Dense.of(each.to(tensor.dtype))}) for each in halved)
        return self.prober.ask(call, *others).same == (False, True)

    def _is_width_of_what_is_written(self, slot: Slot, call: Call) -> bool:
        param = self.draft.tensors[slot.argument] if slot.role is Role.DIMENSION else None
        is_a_width = bool(param and param.mutated and 0 < slot.dim == len(param.dims) - 1)
        return is_a_width and self.prober.has_reference and slot.argument in self.prober.ask(call).written

    def _rest_can_grow_too(self, move: Move) -> bool:
        """Without a reference: an op that checks nothing ignores what a tensor gains, and reads past a shorter one."""
        counts = {self.count(slot) for slot in move if slot in self.movable}
        apart = [slot for slot in self.stuck if slot not in move and self.count(slot) in counts]
        if not apart or len(counts) > 1:
            return True
        rest = self._with_followers(self.as_move(apart), FACTOR)
        if rest is None or not self._gains_matter(rest, apart, FACTOR, any_is_enough=True):
            return False
        # A forward may do without a size that its backward goes by.
        return not self._has_wrong_gradients(rest, FACTOR) or self._has_wrong_gradients({}, 1)

    def _has_wrong_gradients(self, move: Move, factor: int) -> bool:
        return self.prober.handling(self._call(move, factor), gradients=True).fails

    def _handling(self, move: Move) -> Handling:
        near = self.slots.real if self.slots.elements(self.slots.real) <= LARGE_FOR_THE_OP else self.slots.base
        return self.prober.handling(self.slots.call(_grown(near, move, 2)))


def _grown(numbers: Numbers, move: Mapping[Slot, int], factor: int) -> dict[Slot, int]:
    return {**numbers, **{slot: max(numbers[slot] - stays, 1) * factor + stays for slot, stays in move.items()}}
