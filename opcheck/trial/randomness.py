"""Whether an op's results are random. Drawing numbers does not make them so, as dropout with p = 0 shows."""

from __future__ import annotations

import random
from collections.abc import Callable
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
