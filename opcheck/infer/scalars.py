"""Other values for the numbers, flags and words of a call, and for the defaults that it leaves out."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from opcheck.case import Call, Dense
from opcheck.domain import OneOf
from opcheck.infer.draft import Draft
from opcheck.infer.probes import Answer, Handling

MOST_WORDS = 200  # that are tried


def infer_scalars(draft: Draft, fixed: Sequence[str]) -> None:
    plain = draft.call()
    usual = draft.prober.ask(plain)
    if not usual.accepted:
        return
    for name, value in draft.example.scalars.items():
        if name not in (*draft.scalars, *draft.computed, *fixed):
            if choices := _Scalar(draft, plain, usual, name, value).choices():
                draft.scalars[name] = OneOf(value, *choices)


class _Scalar:
    def __init__(self, draft: Draft, plain: Call, usual: Answer, name: str, value: Any) -> None:
        self.draft, self.prober, self.plain, self.usual = draft, draft.prober, plain, usual
        self.name, self.value = name, value
        self.rank = max((len(tensor.shape) for tensor in plain.tensors.values()), default=0)
        self.is_implied = name in draft.example.implied

    def _with(self, choice: Any) -> Call:
        return self.plain.with_inputs({self.name: choice})

    def choices(self) -> list[Any]:
        candidates = dict.fromkeys([*self._candidates(), *self.draft.example.default_of(self.name)])
        answers = {c: self.prober.ask(self._with(c), self.plain) for c in candidates if repr(c) != repr(self.value)}
        valid = {
            choice: answer
            for choice, answer in answers.items()
            if answer.accepted and not answer.mutates and (answer.finite or not self.usual.finite)
        }
        is_ignored = all(answer.same == (True,) for answer in valid.values())
        if is_ignored and self.is_implied:  # nobody asked for it, and the reference does not say what it should do
            return []
        if is_ignored and type(self.value) is int:
            return self._launch_parameters([*valid])
        if is_ignored and type(self.value) is not bool:  # an option that a short reference leaves out
            return self._only([*filter(self._is_right, valid)], valid, "the value")
        if isinstance(self.value, str):  # a KeyError is how many ops refuse a word
            return [word for word in valid if self.prober.handling(self._with(word)) is not Handling.BREAKS]
        if self._is_axis():
            return [*valid]
        allowed = [choice for choice in valid if not self._changes_sign(choice) or self._is_right(choice)]
        # An op that knows what the reference means by -1 has its convention, and so must know what 0 means too.
        if type(self.value) is int and self.value > 0 and -1 in allowed and 0 in valid and 0 not in allowed:
            if self.prober.handling(self._with(0)) is Handling.WRONG:
                allowed.insert(0, 0)  # first, so that a short run gets to it
        return self._only(allowed, valid, "the sign")

    def _only(self, allowed: list[Any], valid: Collection[Any], kept: str) -> list[Any]:
        if len(allowed) < len(valid):
            self.draft.keep(f"{kept} of {self.name}")
        return allowed

    def _is_right(self, choice: Any) -> bool:
        return self.prober.is_right(self._with(choice))

    def _changes_sign(self, choice: Any) -> bool:
        if type(choice) is int and type(self.value) is int:
            return choice <= 0 < self.value or choice < 0 <= self.value
        return type(choice) is float and type(self.value) is float and (choice < 0) != (self.value < 0) and choice != 0

    def _is_axis(self) -> bool:
        """Counted from the other end, it gives the same."""
        if type(self.value) is not int or not -self.rank <= self.value < self.rank:
            return False
        other_end = self.value + (self.rank if self.value < 0 else -self.rank)
        return self.prober.ask(self._with(other_end), self.plain).same == (True,)

    def _launch_parameters(self, valid: list[Any]) -> list[Any]:
        """An integer that the reference ignores is a block size, or else a stride or a count that must stay right."""
        tensors = [t for call in (self.plain, self.draft.example.call) for t in call.tensors.values()]
        geometry = {n for t in tensors if isinstance(t, Dense) for n in (*t.shape, *t.strides, t.numel)}
        choices = [each for each in (2 * self.value, self.value // 2) if each in valid and each > 0]
        if self.value in geometry or self.value < 2:
            return [choice for choice in choices if self._is_right(choice)]
        return choices

    def _candidates(self) -> Iterator[Any]:
        value = self.value
        if isinstance(value, bool):
            yield not value
        elif isinstance(value, str):
            unknown = self._with("no such word")
            if not self.prober.ask(unknown).accepted:  # or any word would pass
                yield from self.prober.words(unknown)[:MOST_WORDS]
        elif isinstance(value, int):
            yield from (value + 1, 1, 0, -1, 2, value - 1, 2 * value, value // 2, 3, -2, self.rank - 1, 7, 8, 37)
        elif 0 < abs(value) < 1e-2:  # an epsilon
            yield from (value * 100, value / 10, 0.5)
        else:
            yield from (0.5, 2.0, 0.0, 1.0, -1.0, value / 2, value * 3, -value, 0.1, 20.0)
