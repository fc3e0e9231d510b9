"""The gradients of a random op. With its draws fixed it is a function, whose slopes its gradients must give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.support.tensors import tensors_in
from opcheck.trial.backward import gradients, incoming_gradient

DIRECTIONS = 8
ALLOWED_SHARE = 0.05  # of the gradient's norm


def random_gradient_difference(
    forward: Callable[[dict[str, Any]], Any],
    inputs: Callable[[], dict[str, Any]],
    leaves: Sequence[str],
    meanwhile: Callable[[], Any] = lambda: None,
) -> str | None:
    """`forward` must draw the same numbers at each call. `meanwhile` runs before the backward.

    Curvature and jumps show as a bend.
    """
    found, used = gradients(forward, inputs(), leaves, meanwhile=meanwhile, remarks=[])

    def loss(change: dict[str, torch.Tensor]) -> float:
        given = inputs() | change
        for name in leaves:  # a forward may take another path when it has nothing to save
            given[name].requires_grad_()
        try:
            outputs = [each.detach() for each in tensors_in(forward(given)).values()]
        except (RuntimeError, ValueError):  # a step has left the domain, and NaN decides nothing
            return float("nan")
        return sum(float((outputs[i].double() * incoming_gradient(outputs[i], "contiguous")).sum()) for i in used)

    results = [each.detach() for index, each in enumerate(tensors_in(forward(inputs())).values()) if index in used]
    terms = [each.double() * incoming_gradient(each, "contiguous") * torch.finfo(each.dtype).eps for each in results]
    middle, rounding = loss({}), sum(float(each.norm()) for each in terms) / 2
    for name, gradient in zip(leaves, found.values()) if loss({}) == middle else ():
        values, generator = inputs()[name], torch.Generator().manual_seed(0)
        if loss({name: values + 0}) != middle:  # on a GPU the draws may depend on the layout, which a sum loses
            continue
        step = (2**-4 if values.itemsize < 4 else 2**-7) * float(values.double().abs().square().mean().sqrt())
        errors, bends, slopes = [], [], []
        for direction in range(DIRECTIONS):
            change = (torch.randn(values.shape, generator=generator) * step).to(values)
            change = (values + change) - values  # so that the dtype holds both ends, or nearly
            above, below = loss({name: values + change}) - middle, middle - loss({name: values - change})
            slopes.append((above + below) / 2)
            errors.append(float((gradient.double() * change.cpu().double()).sum()) - slopes[-1])
            bends.append(above - below)
            error, bend, slope = (torch.tensor(each).square().mean().sqrt() for each in (errors, bends, slopes))
            allowed = ALLOWED_SHARE * max(float(slope), step * float(gradient.double().norm()))
            if direction and not error > allowed:
                break
        if slope and error > allowed + 2 * bend + rounding:
            share = f"{float(error / slope):.0%}"
            return (
                f"the gradient of {name} is {share} off finite differences of the forward, with the same seed in both"
            )
    return None
