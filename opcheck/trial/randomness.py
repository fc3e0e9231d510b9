"""Whether an op's results are random. Drawing numbers does not make them so, as dropout with p = 0 shows."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch

from opcheck.case import Call
from opcheck.inputs.simplest import simplest_call
from opcheck.model.spec import Spec
from opcheck.support.tensors import bits

PLAIN_RUNS, OWN_RUNS = 64, 4
_is_random: WeakKeyDictionary[Spec, dict[str, bool]] = WeakKeyDictionary()  # by the values of the scalars


def generator_states(spec: Spec, device: str) -> list[Any]:
    states = [torch.default_generator.get_state()]
    states += [torch.cuda.get_rng_state(device)] if device.startswith("cuda") else []
    states += [g.get_state() for g in (*spec.args.values(), *spec.kwargs.values()) if isinstance(g, torch.Generator)]
    numpy_state = numpy.random.get_state(legacy=False)["state"]
    return [random.getstate(), numpy_state["pos"], numpy_state["key"][0], *(s.numpy().tobytes() for s in states)]


def with_other_seeds(inputs: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """They are multiples of 4, as the offset of a Philox generator must be."""

    def other(seed: Any) -> Any:
        return 4 * torch.randint_like(seed, 2**29) if torch.is_tensor(seed) else 4 * int(torch.randint(2**29, ()))

    return inputs | {name: other(inputs.get(name)) for name in names}


def with_fixed_draws(function: Callable[..., Any]) -> Callable[..., Any]:
    """With every generator in the same state at each call, a random op is a function of its arguments."""

    def run(*args: Any, **kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        for generator in (torch.default_generator, *torch.cuda.default_generators, *given):
            generator.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        return function(*args, **kwargs)

    return run


def varies(spec: Spec, call: Call, run: Callable[[Call], dict[str, torch.Tensor]]) -> bool:
    """For a reference. One that seeds a generator itself has one right result."""

    def does_on(call: Call, count: int) -> bool:
        runs = ([bits(result) for result in run(call).values()] for _ in range(count))
        try:
            first = next(runs)
            return any(again != first for again in runs)
        except Exception:
            return False

    scalars = {name: call.inputs[name] for name in spec.scalars}
    known, key = _is_random.setdefault(spec, {}), f"the reference with {scalars!r}"
    if key not in known:
        known[key] = does_on(simplest_call(spec).with_inputs(scalars), PLAIN_RUNS)
    return known[key] or does_on(call, OWN_RUNS)


def uses_its_draws(spec: Spec, call: Call, device: str, run: Callable[[Call], dict[str, torch.Tensor]]) -> bool:
    """A small call may repeat its result by chance, so the plain call with the same scalars has to repeat too."""

    def repeats(call: Call, count: int) -> bool:
        def once() -> tuple[Any, list[Any]]:
            return [bits(result) for result in run(call).values()], generator_states(spec, device)

        try:
            first, state = once()
            # The same state twice means that the op seeds the generator, and then repeating shows nothing.
            return all(again == first and after != state for again, after in (once() for _ in range(count)))
        except Exception:
            return False

    scalars = {name: call.inputs[name] for name in spec.scalars}
    known, key = _is_random.setdefault(spec, {}), repr(scalars)
    if key not in known:
        known[key] = not repeats(simplest_call(spec).with_inputs(scalars), PLAIN_RUNS)
    known[key] = known[key] or not repeats(call, OWN_RUNS)
    return known[key]
