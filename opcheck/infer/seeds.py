"""Which integer arguments are seeds. It runs in the worker, on the example."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from opcheck.compat import TorchDispatchMode
from opcheck.support.tensors import bits, differs, inexact, unlike
from opcheck.trial.randomness import with_fixed_draws
from opcheck.trial.trial import Trial


def seeds_of(trial: Trial) -> list[str]:
    """Those with which the op's values change, where the reference ignores them or seeds a generator with them.

    An op that draws the very numbers that its reference does is simply compared with it.
    """
    inputs = trial.inputs()
    integers = [name for name, value in inputs.items() if type(value) is int or _holds_integers(value)]
    if trial.spec.reference is None or not integers:
        return []
    usual, usual_seeds = _reference_on(trial, inputs)
    if not usual_seeds or _op_agrees(trial):
        return []
    found = []
    for name in integers:
        with contextlib.suppress(Exception):  # then it has another meaning
            results, seeds = _reference_on(trial, trial.inputs() | {name: inputs[name] + 4})
            if (results == usual or seeds != usual_seeds) and _op_changes_with(trial, name):
                found.append(name)
    return found


def _holds_integers(value: Any) -> bool:
    return torch.is_tensor(value) and not inexact(value) and value.itemsize >= 4


def _op_agrees(trial: Trial) -> bool:
    trial.require_domain()
    pairs = [(trial.eager[own], trial.expected[name]) for name, own in trial.own_names(trial.eager).items()]
    return all(got.shape == expected.shape and not unlike(got, expected).any() for got, expected in pairs)


def _op_changes_with(trial: Trial, name: str) -> bool:
    op = with_fixed_draws(trial.spec.op)
    usual, other = (trial.run((given := trial.inputs()) | {name: given[name] + step}, op) for step in (0, 4))
    same_shapes = all(usual[each].shape == other[each].shape for each in usual)
    return same_shapes and any(differs(usual[each], other[each]).any() for each in usual)


def _reference_on(trial: Trial, inputs: dict[str, Any]) -> tuple[list[Any], list[int]]:
    """Its results with the generators in a fixed state, and the seed of each generator that it draws from."""
    with _Draws() as draws:
        output = with_fixed_draws(trial.invoke_reference)(inputs)
    return [bits(result) for result in trial.results(output, inputs).values()], draws.seeds


class _Draws(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seeds: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            self.seeds.append((kwargs.get("generator") or torch.default_generator).initial_seed())
        return func(*args, **kwargs)
