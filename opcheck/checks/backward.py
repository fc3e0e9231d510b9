"""Taking gradients and slopes, for the `grad` check and its repro scripts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.checks.base import Fault
from opcheck.tensors import bits, densify, is_plain, tensors_in


def incoming_gradient(output: torch.Tensor, layout: str) -> torch.Tensor:
    """Fixed, irregular values that every float dtype holds exactly, in the named layout."""
    values = (torch.arange(1, output.numel() + 1, dtype=torch.float64) ** 2 * 1.7).sin().mul(32).round().add(0.5) / 32
    values = values.view(output.shape).to(output.device, output.dtype)
    if not values.dim() or not values.numel() or layout == "contiguous":
        return values
    dims = list(range(values.dim()))
    order = {"transposed": dims[:-2] + dims[-2:][::-1], "permuted": dims[::-1]}.get(layout, dims)
    return {
        "expanded": lambda: values.flatten()[0].expand(values.shape),  # as the backward of sum() gives it
        "stepped": lambda: torch.stack([values, -values], -1)[..., 0],
        "padded": lambda: torch.cat([values, -values], -1)[..., : values.shape[-1]],
        "offset": lambda: torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape),
    }.get(layout, lambda: values.permute(order).contiguous().permute(order))()


def gradients(
    forward: Callable[[dict[str, Any]], Any],
    inputs: dict[str, Any],
    leaves: Sequence[str],
    layout: str,
    used: Sequence[int] | None = None,
    meanwhile: Callable[[], Any] = lambda: None,
    change: Callable[[torch.Tensor], torch.Tensor] = lambda gradient: gradient,
) -> tuple[dict[str, torch.Tensor], list[int]]:
    """The gradient of each leaf, and the positions of the results that it flowed from: `used`, or all that can."""
    wanted = [inputs[name].requires_grad_() for name in leaves]
    outputs = list(tensors_in(forward(inputs)).values())
    used = [i for i, t in enumerate(outputs) if t.requires_grad and is_plain(t) and (used is None or i in used)]
    if not used:
        return {}, []
    meanwhile()
    incoming = [change(incoming_gradient(outputs[i], layout)).to(outputs[i]) for i in used]
    before = [bits(gradient) for gradient in incoming]
    found = torch.autograd.grad([outputs[i] for i in used], wanted, incoming, allow_unused=True, materialize_grads=True)
    if [bits(gradient) for gradient in incoming] != before:
        raise Fault("mutation", "the backward writes to its incoming gradient, which other ops may share")
    return {f"gradient of {name}": densify(gradient) for name, gradient in zip(leaves, found)}, used


def slope_difference(
    forward: Callable[[dict[str, Any]], Any],
    inputs: Callable[[], dict[str, Any]],
    name: str,
    gradient: torch.Tensor,
    used: Sequence[int],
) -> str | None:
    """Compare a gradient with the slope of the op itself in three directions. Kinks and noise decide nothing."""

    def loss(change: torch.Tensor) -> float:
        given = inputs()
        given[name] = given[name] + change.to(given[name])
        outputs = list(tensors_in(forward(given)).values())
        return sum(
            float((outputs[i].detach().double() * incoming_gradient(outputs[i], "contiguous")).sum()) for i in used
        )

    wrong = []
    for seed in range(3):
        direction = torch.randn(gradient.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        low, middle, high = (loss(direction * step) for step in (-1e-3, 0, 1e-3))
        left, right, claimed = (middle - low) / 1e-3, (high - middle) / 1e-3, float((gradient * direction).sum())
        error, noise = abs(claimed - (left + right) / 2), abs(left - right) + 2e-3 * (abs(middle) + 1)
        if left and right and error > 8 * noise + 0.03 * float(gradient.norm()):
            wrong.append(
                f"the gradient of {name} gives a slope of {claimed:.4g}, and the op's own is {(left + right) / 2:.4g}"
            )
    return wrong[0] if len(wrong) > 1 else None
