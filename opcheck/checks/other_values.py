"""The same call with other values, for the checks that write those into inputs which are already on the device."""

from __future__ import annotations

from opcheck.case import Call, Dense
from opcheck.inputs.edits import refilled
from opcheck.model.spec import Spec

NEEDS_A_GPU = "it needs a CUDA device"


def with_other_values(spec: Spec, call: Call, device: str, seed: int) -> Call:
    """With new values in the tensors that can be written to on the device, and that nothing else is made from."""
    other = refilled(spec, call, seed=seed)
    return call.with_inputs({name: other.inputs[name] for name in writable(spec, call, device)})


def to_restore(spec: Spec, call: Call, device: str) -> list[str]:
    """The inputs that get their values anew after a warm-up: those that are varied, and those that the op changes."""
    changed = [name for name in spec.mutated if isinstance(call.tensors.get(name), Dense)]
    return list(dict.fromkeys([*writable(spec, call, device), *changed]))


def writable(spec: Spec, call: Call, device: str) -> list[str]:
    return [
        name
        for name, param in spec.tensors.items()
        if name in call.tensors and name in spec.plain_tensors and (param.device or device) == device
    ]
