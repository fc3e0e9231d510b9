"""grad: gradients against the reference's, or against finite differences; and compiled against eager."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opcheck.case import Call, Case
from opcheck.case.dense import Transform
from opcheck.checks.base import Check, Effort, Fault, Options, Skip, is_tame
from opcheck.checks.compile import compilable, compiled_op, explain_compiler_errors
from opcheck.checks.tolerance import Results
from opcheck.checks.trial import Trial, require_outline
from opcheck.compat import lacks_backward
from opcheck.outcome import Failed
from opcheck.spec import Spec
from opcheck.strategies.edits import refilled
from opcheck.tensors import bits, densify, is_plain, tensors_in, widen

if TYPE_CHECKING:
    from opcheck.source.script import Script

INCOMING = ("transposed", "expanded", "contiguous", "stepped", "permuted", "padded", "offset")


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


def _leaves(trial: Trial, case: Case) -> list[str]:
    """With "only", one input alone requires grad, as when weights are frozen."""
    leaves = trial.differentiable
    return [leaves[int(case.options["only"]) % len(leaves)]] if leaves and "only" in case.options else leaves


def run(trial: Trial, case: Case) -> None:
    leaves, layout = _leaves(trial, case), str(case.options.get("incoming", "contiguous"))
    if not leaves:
        raise Skip("no input is differentiable")
    half = any(tensor.dtype.itemsize <= 2 for name, tensor in trial.call.tensors.items() if name in leaves)
    if not _moderate(trial.call, 16 if half else 1e4):
        raise Skip("gradients are not compared on extreme values")
    if trial.random:
        raise Skip("the op is random")

    def another_forward() -> None:  # it shows a backward that keeps its tensors anywhere but in its own context
        if "interleaved" in case.options:
            others = trial.inputs(refilled(trial.spec, trial.call, seed=1))
            for name in leaves:
                others[name].requires_grad_()
            with contextlib.suppress(Exception):
                trial.invoke(others)

    got, used = _differentiate(lambda: gradients(trial.invoke, trial.inputs(), leaves, layout, None, another_forward))

    def by(forward: Callable[..., Any], transform: Transform | None) -> Results:
        inputs = trial.inputs(trial.plain, transform=transform)
        change = lambda gradient: (transform or widen)(gradient.cpu()).contiguous()  # noqa: E731
        found, reached = gradients(forward, inputs, leaves, layout, used, change=change)
        return found if reached == used else {}

    trusted = trial.invoke_reference if trial.spec.reference else trial.invoke
    native: Results = {}
    with contextlib.suppress(Exception):  # the reference need not be differentiable
        native = by(trusted, None)
    if not native:
        trusted = trial.invoke
        native = by(trusted, None)
    by_reference = trusted == trial.invoke_reference
    oracle = trial.oracle_of(functools.partial(by, trusted), native, may_widen=by_reference, gradients=True)
    other, source = (None, "") if by_reference else (native, " as on contiguous copies")
    if "compiled" in case.options:
        compiled = compiled_op(trial.spec.op, [], "inductor", dynamic=False, surround=False)
        with explain_compiler_errors():
            forward = functools.partial(trial.invoke, function=compiled)
            got, other, source = gradients(forward, trial.inputs(), leaves, layout, used)[0], got, " as in eager mode"
    require_outline(got, {name: (tuple(t.shape), t.dtype) for name, t in native.items()}, source)
    for name, gradient in got.items():
        oracle.compare(name, gradient, other and other[name], source=source)
    if not by_reference and "compiled" not in case.options:
        _require_slopes(trial, leaves, used, half)


def _differentiate(attempt: Callable[[], tuple[Results, list[int]]]) -> tuple[Results, list[int]]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*autograd kernel was not registered")
            got, used = attempt()
    except Exception as error:
        if lacks_backward(error):
            raise Skip("the op has no backward") from error
        error.add_note("in the backward pass")
        raise
    if not used:
        raise Skip("no result is differentiable")
    return got, used


def _require_slopes(trial: Trial, leaves: list[str], used: list[int], half: bool) -> None:
    tensors = [trial.call.tensors[name] for name in leaves]
    if half or not is_tame(trial.call) or any(t.dtype.is_complex for t in tensors):
        return
    inputs = functools.partial(trial.inputs, trial.plain)
    found = gradients(trial.invoke, inputs(), leaves, "contiguous", used)[0]
    for name, gradient in zip(leaves, found.values()):
        difference = None
        with contextlib.suppress(Exception):  # a step may leave the op's domain
            difference = slope_difference(trial.invoke, inputs, name, gradient, used)
        if difference:
            raise Fault("slope", difference)


def _moderate(call: Call, limit: float) -> bool:
    """Tiny values count as extreme too: in a backward they are often divided by."""
    floats = [widen(t.tensor()).abs() for t in call.tensors.values() if t.dtype.is_floating_point and t.numel]
    return all(
        values.numel() == 0 or (peak := float(values.max())) == 0 or 1 / limit <= peak <= limit for values in floats
    )


def on_each(index: int, call: Call) -> Options:
    options: dict[str, Any] = {"incoming": INCOMING[index % len(INCOMING)]}
    options |= {"only": index // 5} if index % 5 == 3 else {}
    options |= {"interleaved": True} if index % 6 == 4 else {}
    return {key: value for key, value in options.items() if value != "contiguous"}


def afterwards(spec: Spec, calls: Sequence[Call], effort: Effort) -> Iterator[Case]:
    for call in itertools.islice(compilable(spec, calls), -(-effort.graphs // 8)):
        yield Case("grad", (call,), {"compiled": True, "incoming": "transposed"})


def repro(script: Script, case: Case, failed: Failed) -> str:
    leaves, layout = _leaves(Trial(script.spec, case.call, ""), case), case.options.get("incoming", "contiguous")
    differentiate = script.use(gradients)

    def line(function: str, inputs: str = "inputs()", layout: Any = layout, more: str = "") -> str:
        return f"{differentiate}(lambda given: invoke({function}, given), {inputs}, {leaves!r}, {layout!r}{more})"

    if failed.kind == "slope":
        return f"""\
got, used = {line("op", layout="contiguous")}
for name, gradient in zip({leaves!r}, got.values()):
    difference = {script.use(slope_difference)}(lambda given: invoke(op, given), inputs, name, gradient, used)
    assert not difference, difference"""
    if "compiled" in case.options:
        compiled = f"compiled = {script.use(compiled_op)}(op, [], 'inductor', dynamic=False, surround=False)"
        return f"{compiled}\nexpected, _ = {line('op')}\ngot, _ = {line('compiled')}\n{script.assertion(failed, 'expected')}"
    more = ""
    if "interleaved" in case.options:
        others = script.inputs("other_inputs", refilled(script.spec, case.call, seed=1))
        more = f", meanwhile=lambda: {line('op', others + '()')}"
    return f"got, _ = {line('op', more=more)}\n{script.assertion(failed)}"


CHECK = Check("grad", run, repro, ("dense", "layout", "memory", "schema", "modes"), on_each, afterwards)
