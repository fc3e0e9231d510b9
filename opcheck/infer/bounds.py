"""How far the integers of a tensor may go, and whether a size sets that bound."""

from __future__ import annotations

import bisect
import itertools
import math

import torch

from opcheck.case import Call, Dense
from opcheck.case.values import MATRIX_PATTERNS, TOTALLING_PATTERNS, UNIQUE_PATTERNS
from opcheck.infer.draft import Draft, Loosening
from opcheck.infer.probes import Handling
from opcheck.infer.slots import Bound, Role, Slot, Slots
from opcheck.infer.table import FEWEST_SAMPLES
from opcheck.inputs.simplest import tensor_input
from opcheck.relations import counting_up, lengths_of
from opcheck.support.tensors import inexact

PADDINGS = (-1, -100)  # what libraries put where there is no index
FAR_FROM_THE_EXAMPLE = 2**20  # and still harmless to a reference that takes memory in proportion
LARGE = 2**30  # float32 holds it but not its neighbours, and int32 holds it but not the sum of two


def find_bounds(draft: Draft, slots: Slots) -> None:
    for name, computed in [*draft.computed.items()]:
        if computed.function is lengths_of:
            _free_lengths_of_something_else(draft, slots, name)
    for name, param in draft.free_tensors.items():
        is_bounded = param.pattern not in (*TOTALLING_PATTERNS, counting_up, *MATRIX_PATTERNS)
        if type(param.high) is int and is_bounded and name not in slots.bounds and _holds_indices(draft, name):
            _Search(draft, slots, name).run()
            _keep_the_end(draft, slots, name)


def _keep_the_end(draft: Draft, slots: Slots, name: str) -> None:
    """Sorted integers that reach their bound are the ends of segments."""
    param, bound = draft.tensors[name], slots.bounds.get(name)
    reach_it = (
        bound
        and not bound.gap
        and param.pattern == "sorted"
        and draft.values_shown(name)[0][..., -1].long().min() == param.high
    )
    if reach_it:
        draft.tensors[name] = param.but(pattern="ends")


def _holds_indices(draft: Draft, name: str) -> bool:
    param = draft.tensors[name]
    return not inexact(param.dtype[0]) or callable(param.pattern)


def _free_lengths_of_something_else(draft: Draft, slots: Slots, name: str) -> None:
    """Lengths that equal the steps of some offsets may count another thing, which holds at least that much.

    So it is with the keys in a cache and the queries of a fresh prompt. They then have a bound of their own.
    """
    computed, values = draft.computed.pop(name), draft.example.call.tensors[name].tensor()
    plain = draft.tensors[name]
    draft.tensors[name] = plain.but(low=0, high=int(values.long().max()))
    added = slots.add_tensor(name)
    [count] = [value - 1 for slot, value in slots.base.items() if slot == Slot(computed.of[0], Role.DIMENSION)]
    slots.base |= dict.fromkeys(added, count)
    if draft.prober.asks_on_cpu:
        _Search(draft, slots, name).run()
    bound = Slot(name, Role.BOUND)
    totals = slots.base[Slot(computed.of[0], Role.TOTAL)], None
    if slots.base.get(bound) not in totals and not slots.bounds[name].is_guessed:
        draft.floors[name] = computed
        return
    draft.tensors[name], draft.computed[name] = plain, computed
    slots.bounds.pop(name, None)
    for slot in (*added, bound):
        slots.real.pop(slot, None)
        slots.base.pop(slot, None)


class _Search:
    def __init__(self, draft: Draft, slots: Slots, name: str) -> None:
        self.draft, self.slots, self.name, self.prober = draft, slots, name, draft.prober
        self.param = slots.param(name, slots.base)
        self.least, self.most = int(self.param.low), int(self.param.high)  # type: ignore[arg-type]
        self.base = slots.call(slots.base)
        numbers = {slot: slots.base[slot] for slot in slots.of_role(Role.DIMENSION, Role.SCALAR)}
        self.sizes = {value for slot, value in numbers.items() if slot.argument != name}
        # A slot of a paged cache is bounded by the pages times their size.
        self.products = {a * b for a, b in itertools.combinations(numbers.values(), 2)} | {*numbers.values()}
        self.all_at_once = True

    def run(self) -> None:
        far = 2 * max(self.sizes | self.products, default=0)
        if not inexact(self.param.dtype[0]):
            far = min(far, torch.iinfo(self.param.dtype[0]).max)
        if self.least >= 0 and self.most >= far and self._indexes_another_table():
            far = 2 * self.most + 1
        if self.least < 0 or self.most >= far:
            self._as_data()
        elif self.prober.asks_on_cpu:
            self.all_at_once = self._accepts(self.most)
            self._by_asking(far)
            self._lower()
        else:
            self._by_guessing()

    def _indexes_another_table(self) -> bool:
        """One that is no argument, as a module's weight is not."""
        if not self.prober.asks_on_cpu or inexact(dtype := self.param.dtype[0]) or self.most > FAR_FROM_THE_EXAMPLE:
            return False
        return 2 * self.most < torch.iinfo(dtype).max and not self._accepts(2 * self.most + 1)

    def _at(self, value: int) -> Call:
        """With every element at `value`, or where the reference needs them apart, only the largest."""
        tensor = self.base.tensors[self.name]
        if callable(self.param.pattern):
            drawn = tensor_input(self.param.but(low=value, high=value), {}, tensor.dtype)
            return self.base.with_inputs({self.name: drawn})
        if self.all_at_once:
            return self._with(self.base, value, at=slice(None))
        values = tensor.tensor().long()
        return self._with(self.base, value, at=values.argmax() if value >= self.most else values.argmin())

    def _with(self, call: Call, value: int, at: slice | torch.Tensor) -> Call:
        """With a value at some places of the flattened tensor."""
        values = call.tensors[self.name].tensor().clone(memory_format=torch.contiguous_format)
        values.view(-1)[at] = value
        return self.draft.completed(call.with_inputs({self.name: Dense.of(values)}))

    def _accepts(self, value: int) -> bool:
        return self.prober.ask(self._at(value)).accepted

    def _is_same(self, one: int, other: int) -> bool:
        return self.prober.ask(self._at(one), self._at(other)).same == (True,)

    def _by_asking(self, far: int) -> None:
        """The values go up by doubling, since the reference may take time or memory in proportion to them."""
        last, value = self.most, 2 * self.most + 1
        while last < far:
            value = min(value, far)
            answer = self.prober.ask(self._at(value), self._at(last))
            if not answer.accepted:
                first_refused = last + bisect.bisect(range(last, value), False, key=lambda v: not self._accepts(v))
                self._ends_at(max(first_refused - 1, self.most))
                return
            if answer.same == (True,):
                self._saturates(last)
                return
            last, value = value, 2 * value + 1
        self._by_guessing()

    def _ends_at(self, top: int) -> None:
        for sizes, gap in itertools.product((self.sizes, self.products), (1, 0)):
            if top + gap in sizes:
                self._bind(top + gap, Bound(gap))
                return
        self._set(high=top)

    def _saturates(self, beyond: int) -> None:
        bound = bisect.bisect(range(beyond), False, key=lambda value: self._is_same(value, beyond))
        if bound < max(self.most, 2) or bound not in self.sizes | self.products:
            self._by_guessing()
            return
        # A length may equal its bound, while an expert's number may not. The reference shows no difference.
        reaches = bound == self.most or self.prober.handling(self._at(bound)) is Handling.RIGHT
        self._bind(bound, Bound(0 if reaches else 1, saturates=True))

    def _by_guessing(self) -> None:
        """An index out of range would be our fault, so the bound is the least size that the values could belong to."""
        bound = min((size for size in self.sizes if size >= self.most), default=None)
        if self._holds_flags and (self.prober.asks_on_cpu or 2 not in self.sizes):  # or they may be indices
            self._as_flags()
        elif bound is not None and (bound <= 2 * (self.most + 1) or not self.prober.asks_on_cpu):
            self._bind(bound, Bound(int(bound > self.most), is_guessed=True))
            if self.least and not self.prober.asks_on_cpu:
                self._set(low=int(bound == self.most))
        else:
            self._as_data()

    @property
    def _holds_flags(self) -> bool:
        """As an attention mask of integers does. So many indices or counts would go past 1."""
        count = self.draft.example.call.tensors[self.name].numel
        return self.least >= 0 and self.most == 1 and count >= FEWEST_SAMPLES and not callable(self.param.pattern)

    def _as_flags(self) -> None:
        """An example with no padding has only ones. All zeros would say nothing, since that often gives NaN."""
        if self.least and self.prober.has_reference:
            tensor = self.base.tensors[self.name]
            odd_columns = torch.arange(tensor.numel).view(tensor.shape)[..., 1::2]
            if odd_columns.numel() and self.prober.is_valid(self._with(self.base, 0, at=odd_columns)):
                self._set(low=0)

    def _as_data(self) -> None:
        """Values that fill most of so many bits may fill all of them."""
        if self.prober.has_reference and self.most < LARGE and self._may_be_large():
            self._set(high=LARGE)
            return
        if self.param.pattern or not self.prober.has_reference:
            return
        if self.param.mutated and not self.most and self.name not in self.prober.ask(self.base).written:
            return  # a flag that is already raised would show nothing
        info = torch.iinfo(self.param.dtype[0])
        bits = max(self.most, -self.least - 1, 1).bit_length()
        if info.bits == 8:  # an op that is right on most bytes may have its faults at the ends
            self._try_any_bits(info, info.min * 3 // 4, info.max * 3 // 4)
        elif info.bits - 8 < bits and info.bits <= 32 and self.least == self.most:
            # One packed word throughout, such as the zero points of a symmetric quantiser. Another shows if it is read.
            self._try_any_bits(info, self.most // 2, self.most // 2)
        low, high = max(-(2**bits), info.min) if self.least < 0 else self.least, min(2**bits - 1, info.max)
        if not self.prober.asks_on_cpu and self.least >= 0:
            return
        if self.most - self.least >= math.floor(0.7 * (high - low)) and self._accepts(high) and self._accepts(low):
            self._set(low=low, high=high)

    def _may_be_large(self) -> bool:
        """An op on integers alone has one right result at any magnitude. It may lose that by way of a float."""
        dtypes = [tensor.dtype for tensor in self.base.tensors.values()]
        if any(map(inexact, dtypes)) or self.param.dtype[0].itemsize < 4 or not self.prober.asks_on_cpu:
            return False
        usual, far = (self.prober.ask(call, measure=True) for call in (self.base, self._at(FAR_FROM_THE_EXAMPLE)))
        is_as_cheap = far.accepted and (far.peak, far.steps) == (usual.peak, usual.steps)
        return is_as_cheap and far.are_integers and self.prober.handling(self._at(LARGE)) is Handling.RIGHT

    def _try_any_bits(self, info: torch.iinfo, low: int, high: int) -> None:
        """The tensor gets every value of its dtype if the op is right on those from `low` to `high`."""
        name = self.name

        def apply(looser: Draft) -> None:
            looser.tensors[name] = looser.tensors[name].but(low=info.min, high=info.max)

        def witnesses(looser: Draft) -> list[Call]:
            return [looser.call(tensors={name: looser.tensors[name].but(low=low, high=high)})]

        self.draft.loosenings.append(Loosening(name, f"within [{self.least}, {self.most}]", apply, witnesses))

    def _lower(self) -> None:
        """Down to 0 where the reference goes along. Below that there is only padding."""
        for low in range(min(self.least, 2)):
            if (answer := self.prober.ask(self._at(low))).accepted and (
                answer.finite or not self.prober.ask(self.base).finite
            ):
                self._set(low=low)
                break
        param = self.draft.tensors[self.name]
        is_index = self.name in self.slots.bounds and self.slots.bounds[self.name].gap and param.dtype[0].itemsize >= 4
        if not is_index or param.sentinel or param.pattern not in (None, *UNIQUE_PATTERNS) or param.mutated:
            return
        if padding := next(filter(self._is_padding, PADDINGS), None):
            self._set(sentinel=padding)

    def _is_padding(self, value: int) -> bool:
        """Torch counts -1 from the end. A reference that does something else with it has been written to."""
        last = int(self.slots.param(self.name, self.slots.base).high)  # type: ignore[arg-type]
        answer = self.prober.ask(self._with_largest(value), self._with_largest(max(last + 1 + value, 0)))
        if not answer.accepted:
            return False
        bound, example = self.slots.bounds[self.name], self.draft.example
        is_special = answer.same == (False,) and not (bound.saturates or bound.is_guessed)
        numbers = *example.scalars.values(), *example.left_out.values()
        # The reference has -100 from torch's losses, so the op must show that it means to have it too.
        if is_special and (value == -1 or value in [each for each in numbers if type(each) is int]):
            return True
        if self.draft.tensors[self.name].pattern in UNIQUE_PATTERNS and answer.same == (True,):
            return False  # each such index would name the same slot, and any of those writes may win
        handling = self.prober.handling(self._padded(example.call, value))
        # An op whose own check lets this value in, and not the next, means to take it.
        is_admitted = handling is Handling.WRONG and self._op_refuses(value - 1)
        if is_special and not (handling is Handling.RIGHT or is_admitted):
            self._keep_free_of(value)
        return handling is Handling.RIGHT or is_admitted

    def _op_refuses(self, value: int) -> bool:
        return self.prober.handling(self._padded(self.draft.example.call, value)) is Handling.REFUSES

    def _keep_free_of(self, padding: int) -> None:
        name = self.name

        def apply(looser: Draft) -> None:
            looser.tensors[name] = looser.tensors[name].but(sentinel=padding)

        def witnesses(looser: Draft) -> list[Call]:
            return [self._padded(looser.call(), padding)]

        self.draft.loosenings.append(Loosening(name, f"free of the padding {padding}", apply, witnesses))

    def _padded(self, call: Call, padding: int) -> Call:
        return self._with(call, padding, at=slice(None, None, 2))

    def _with_largest(self, value: int) -> Call:
        """With `value` in the place of the largest index."""
        return self._with(self.base, value, at=self.base.tensors[self.name].tensor().long().argmax())

    def _bind(self, value: int, bound: Bound) -> None:
        slot = Slot(self.name, Role.BOUND)
        self.slots.bounds[self.name] = bound
        self.slots.base[slot] = self.slots.real[slot] = value
        self._set(high=value - bound.gap)

    def _set(self, **options: int) -> None:
        self.draft.tensors[self.name] = self.draft.tensors[self.name].but(**options)
