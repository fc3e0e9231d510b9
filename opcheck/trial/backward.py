"""Taking gradients and slopes, for the `grad` check and its repro scripts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opcheck.model.endings import Fault
from opcheck.model.kinds import Wrong
from opcheck.support.tensors import changes_noted, densify, is_plain, parts, tensors_in, widen


@functools.cache
def irregular_numbers() -> bytearray:
    """As int32: odd ones from -63 to 63 in the high bits, and in the low bits less than any half precision holds.

    The first is far from 1, or a backward that ignores the gradient of a loss would be right in half precision.
    A tensor could not be kept, since it belongs to the mode that made it.
    """
    period = 65521  # a prime
    index = torch.arange(period, device="cpu")
    odd = ((index * index * 7919 + index * 1103 + 52) % period % 64) * 2 - 63
    return bytearray((odd * (2**17 + index * 37 % 63 - 31)).to(torch.int32).numpy())


def incoming_gradient(output: torch.Tensor, layout: str, device: Any = None) -> torch.Tensor:
    """Fixed, irregular values in the named layout. Both half precisions round them alike, and float32 holds them."""
    count, numbers = output.numel(), irregular_numbers()
    whole = torch.frombuffer(numbers * (4 * count // len(numbers) + 1), dtype=torch.int32)[:count]
    values = (whole / 2**23).to(output.dtype).view(output.shape)
    values = values.to(device or output.device, non_blocking=output.is_cuda)
    if not values.dim() or not values.numel() or layout == "contiguous":
        return values
    dims = list(range(values.dim()))
    order = {"transposed": dims[:-2] + dims[-2:][::-1], "permuted": dims[::-1]}.get(layout, dims)
    return {
        "expanded": lambda: values.flatten()[0].expand(values.shape),  # as the backward of sum() gives it
        "expanded down": lambda: values[:1].expand(values.shape),
        "expanded across": lambda: values[..., :1].contiguous().expand(values.shape),
        "positive": lambda: values.abs().to(values.dtype),  # a long sum of these outgrows half precision
        "stepped": lambda: torch.stack([values, -values], -1)[..., 0],
        "padded": lambda: torch.cat([values, -values], -1)[..., : values.shape[-1]],
        "offset": lambda: torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape),
    }.get(layout, lambda: values.permute(order).contiguous().permute(order))()


def gradients(
    forward: Callable[[dict[str, Any]], Any],
    inputs: dict[str, Any],
    leaves: Sequence[str],
    used: Sequence[int] | None = None,
    *,
    incoming: str = "contiguous",
    last_only: bool = False,
    alone: int | None = None,
    twice: bool = False,
    meanwhile: Callable[[], Any] = lambda: None,
    change: Callable[[torch.Tensor], torch.Tensor] | None = None,
    remarks: list[str] | None = None,
) -> tuple[dict[str, torch.Tensor], list[int]]:
    """The gradient of each leaf, and the positions of the results that it flowed from.

    Those are `used`, or else all that can, or one of them `alone`. `incoming` is the layout of every result's
    gradient, or of the `last_only`. With `twice`, it is the second backward through the graph that counts.
    A module's parameters that are among the `inputs` but no leaves are frozen. A backward that writes to its incoming
    gradient raises `Fault`, or with `remarks` is noted there.
    """
    wanted = [inputs[name].requires_grad_() for name in leaves]
    with frozen([value for name, value in inputs.items() if name not in leaves]):
        outputs = list(tensors_in(forward(inputs)).values())
    used = [i for i, t in enumerate(outputs) if t.requires_grad and is_plain(t) and (used is None or i in used)]
    if not used:
        return {}, []
    used = used if alone is None else [used[alone % len(used)]]
    meanwhile()
    layouts = ["contiguous" if last_only and i != used[-1] else incoming for i in used]
    sources = [outputs[i] for i in used]

    def seed(source: torch.Tensor, layout: str) -> torch.Tensor:
        if change is None:
            return incoming_gradient(source, layout)
        changed = change(incoming_gradient(source, layout, "cpu")).to(source.dtype)
        return changed.to(source.device, non_blocking=source.is_cuda)

    def backward(retain_graph: bool) -> tuple[torch.Tensor, ...]:
        seeds = list(map(seed, sources, layouts))
        with changes_noted({} if change else {str(i): each for i, each in enumerate(seeds)}) as written:
            found = backward_pass(sources, wanted, seeds, retain_graph=retain_graph, materialize_grads=True)
        if written:
            message = "the backward writes to its incoming gradient, which other ops may share"
            if remarks is None:
                raise Fault(Wrong.MUTATION, message)
            remarks.append(message)
        return found

    # A backward may refuse to keep its graph or to run again, but not be wrong in silence.
    found = None
    for retain_graph in (True, False) if twice else (False,):
        try:
            found = backward(retain_graph)
        except Exception:
            if not retain_graph and found is None:
                raise
    assert found is not None
    return {f"gradient of {name}": where_stored(g, leaf) for name, g, leaf in zip(leaves, found, wanted)}, used


@contextlib.contextmanager
def frozen(values: Sequence[Any]) -> Iterator[None]:
    """For a while, the parameters among these require no grad."""
    trained = [value for value in values if isinstance(value, torch.nn.Parameter) and value.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_()


def backward_pass(*args: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    """`torch.autograd.grad`, whose exceptions say where they come from."""
    try:
        return torch.autograd.grad(*args, **options)
    except Exception as error:
        error.in_backward = True  # type: ignore[attr-defined]
        error.add_note("in the backward pass")
        raise


def gradients_of(
    forward: Callable[[dict[str, Any]], Any], inputs: dict[str, Any], leaves: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Taken in the plainest way, for a check that varies something else."""
    return gradients(forward, inputs, leaves, remarks=[])[0]


def reached(forward: Callable[[dict[str, Any]], Any], inputs: dict[str, Any], leaves: Sequence[str]) -> list[str]:
    """The leaves that get a gradient at all. One of zeros counts."""
    wanted = [inputs[name].requires_grad_() for name in leaves]
    outputs = [t for t in tensors_in(forward(inputs)).values() if t.requires_grad and is_plain(t)]
    if not outputs or not leaves:
        return []
    seeds = [incoming_gradient(output, "contiguous") for output in outputs]
    found = backward_pass(outputs, wanted, seeds, allow_unused=True)
    return [name for name, gradient in zip(leaves, found) if gradient is not None]


def attached(
    forward: Callable[[dict[str, Any]], Any], inputs: dict[str, Any], leaves: Sequence[str]
) -> dict[str, bool]:
    """For each result, whether it is in the leaves' graph."""
    for name in leaves:
        inputs[name].requires_grad_()
    return {name: result.requires_grad for name, result in tensors_in(forward(inputs), "output").items()}


def where_stored(gradient: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
    """Off a sparse tensor's entries, its gradient is a matter of convention."""
    if leaf.layout == torch.strided:
        return densify(gradient)
    ones = leaf.detach().clone()
    parts(ones)[-1].fill_(1)
    return densify(gradient).masked_fill(densify(ones) == 0, 0)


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
        slope, bend, rounding = (left + right) / 2, abs(left - right), 2e-3 * (abs(middle) + 1)
        if left and right and abs(claimed - slope) > 8 * (bend + rounding) + 0.03 * float(gradient.norm()):
            farther = (loss(direction * 3e-3) - loss(direction * -3e-3)) / 6e-3
            if max(bend, abs(farther - slope)) < abs(slope) / 4 + rounding:  # or a step has crossed a pole or a jump
                wrong.append(f"the gradient of {name} gives a slope of {claimed:.4g}, and the op's own is {slope:.4g}")
    return wrong[0] if len(wrong) > 1 else None


def second_backward_difference(run: Callable[[bool], dict[str, torch.Tensor]]) -> str | None:
    """`run` takes gradients on a new graph, with or without `twice`. Two first backwards show how much they vary."""
    first, second = run(False), run(True)

    def distance(others: dict[str, torch.Tensor], name: str) -> float:
        return float((widen(others[name]) - widen(first[name])).norm())

    for name, gradient in first.items():
        size, off = float(widen(gradient).norm()), distance(second, name)
        if off > size / 20 > 0 and all(off > 10 * distance(run(False), name) for _ in range(3)):
            return f"a second backward of the retained graph gives a {name} that is {off / size:.0%} off the first"
    return None
