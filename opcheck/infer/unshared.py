"""The op's optional arguments that the reference lacks. The checks that need no reference still apply to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcheck.case import Call
from opcheck.domain import OneOf
from opcheck.infer.draft import Draft
from opcheck.inputs.sizes import odd_sizes
from opcheck.model.spec import Spec

MOST_ARGUMENTS = 8
MOST_WORDS = 12  # that are tried for one argument
MOST_CHOICES = 3


def find_unshared(draft: Draft, fixed: Sequence[str]) -> dict[str, OneOf]:
    """A value counts if the op shows that it goes with the other arguments, also at sizes that all differ."""
    if not draft.example.left_out:
        return {}
    calls = [draft.call()]
    if draft.prober.is_right(odd := draft.call(odd_sizes(draft.spec()))):
        calls.append(odd)
    found = {}
    paddings = {param.sentinel for param in draft.tensors.values()}  # with another, those places would be indices
    defaults = [(name, value) for name, value in draft.example.left_out.items() if name not in fixed]
    defaults = [(name, value) for name, value in defaults if not (type(value) is int and value in paddings)]
    for name, default in defaults[:MOST_ARGUMENTS]:
        others = dict.fromkeys(value for value in _candidates(draft, name, default) if value != default)
        if taken := [value for value in others if all(draft.prober.takes(call, name, value) for call in calls)]:
            found[name] = OneOf(default, *taken[:MOST_CHOICES])
    return found


def _candidates(draft: Draft, name: str, default: Any) -> Iterator[Any]:
    if type(default) is bool:
        yield not default
    elif type(default) is int:
        yield from (2 * default, default // 2) if default > 1 else (2,)
    elif type(default) is float:
        yield default / 2 or 0.5
    elif type(default) is str and not draft.prober.takes(draft.call(), name, "no such word"):
        yield from draft.prober.words_of_the_op(draft.call())[:MOST_WORDS]


def with_unshared(spec: Spec, choices: dict[str, OneOf]) -> Spec:
    def completed(calls: Sequence[Call]) -> list[Call]:
        return [call.with_inputs({name: each.choices[0] for name, each in choices.items()}) for call in calls]

    examples = completed(spec.examples)
    return replace(
        spec,
        kwargs={**spec.kwargs, **choices},
        unshared=tuple(choices),
        example=next(iter(examples), None),
        more_examples=examples[1:],
        suspects=completed(spec.suspects),
        properties=[replace(each, witnesses=completed(each.witnesses)) for each in spec.properties],
    )
