"""The problem's model and the solution's, with the same parameters. Repro scripts embed this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.formats import problem_of
from opcheck.suites.audit.without_gpu import as_if_on_a_gpu

AS_BUILT = False  # for `drawn`, which has no default, since the cache would build a model for each spelling
SPREAD = 0.5  # of a drawn parameter around its constant, which keeps a scale or a variance positive


def problem_forward(pair: tuple[Any, ...], /, **inputs: Any) -> Any:
    """The reference of a solution's spec. It takes plain data, so that workers and scripts can be given it."""
    return forward(problem_model(Pair(*pair), device_of(inputs), AS_BUILT), [*inputs.values()])


def solution_forward(pair: tuple[Any, ...], /, **inputs: Any) -> Any:
    """The op of that spec."""
    return forward(solution_model(Pair(*pair), device_of(inputs), AS_BUILT), [*inputs.values()])


def device_of(given: dict[str, Any]) -> str:
    return str(next((value.device for value in given.values() if isinstance(value, torch.Tensor)), "cpu"))


def forward(model: torch.nn.Module, given: list[Any]) -> Any:
    with torch.no_grad(), as_if_on_a_gpu():
        return model(*given)


def finish(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


@functools.cache
def problem_model(pair: Pair, device: str, drawn: bool, /) -> torch.nn.Module:
    """With `drawn`, no parameter is all 0 or all 1. It is another model, since one may cache what it has derived."""
    model = built(problem_of(pair).reference, device)
    if drawn:
        for parameter in constant_parameters(model).values():
            draw_around(parameter)
    return model


@functools.cache
def solution_model(pair: Pair, device: str, drawn: bool, /) -> torch.nn.Module:
    model = built(problem_of(pair).solution, device)
    if pair.copies_parameters:
        for name, values in differently_made(model, problem_model(pair, device, AS_BUILT)).items():
            weights_of(model)[name].data.copy_(values)
    if drawn:
        theirs = constant_parameters(problem_model(pair, device, AS_BUILT))
        wanted = {constant_of(parameter) for parameter in theirs.values()}
        buffers = [buffer for name, buffer in model.named_buffers() if name in theirs]
        for tensor in [*model.parameters(), *buffers]:
            if constant_of(tensor) in wanted:
                draw_around(tensor)
    return model


def built(build: Callable[[str], torch.nn.Module], device: str) -> torch.nn.Module:
    """A first call may build it, and must not look random or differ under a mode for that."""
    generators = torch.random.fork_rng([] if device == "cpu" else [device])
    with generators, torch.inference_mode(False), torch.no_grad(), as_if_on_a_gpu():
        return build(device)


def constant_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if constant_of(parameter)}


def constant_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The number of elements and their value, if all are 0 or all are 1."""
    values = (0, 1) if tensor.is_floating_point() and tensor.numel() else ()
    return next(((tensor.numel(), value) for value in values if (tensor == value).all()), None)


def draw_around(constant: torch.Tensor) -> None:
    """The values depend only on the size and the constant. So two models agree, whatever they call the parameter."""
    count, value = constant_of(constant) or (0, 0)
    noise = torch.rand(count, generator=torch.Generator().manual_seed(2 * count + value))
    signs = torch.where(noise < 0.5, -1, 1)
    # None is near its constant, so that a parameter of one element shows too.
    constant.data.copy_((value + SPREAD * (noise - 0.5 + signs / 2)).view(constant.shape))


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters, and the buffers that may have been drawn. Running statistics come from the calls."""
    buffers = {
        name: buffer
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and not constant_of(buffer) and "running_" not in name
    }
    return {name: each for name, each in (dict(model.named_parameters()) | buffers).items() if each.numel()}


def differently_made(model: torch.nn.Module, reference: torch.nn.Module) -> dict[str, torch.Tensor]:
    """For each weight whose values the reference does not have, the reference's one that it stands for."""

    def summary(tensor: torch.Tensor) -> tuple[int, int]:  # exactly the same for a transposed copy
        return tensor.numel(), int(tensor.data.float().view(torch.int32).sum())

    ours, theirs = weights_of(model), weights_of(reference)
    shared = {*map(summary, ours.values())} & {*map(summary, theirs.values())}
    ours, theirs = ({name: each for name, each in m.items() if summary(each) not in shared} for m in (ours, theirs))
    by_name = [name for name, each in ours.items() if name in theirs and theirs[name].shape == each.shape]
    found = {name: theirs.pop(name).data for name in by_name}
    unnamed = {name: each for name, each in ours.items() if name not in found}
    for name, weight in unnamed.items():
        alike = [each for each in theirs.values() if each.shape == weight.shape]
        if sum(each.shape == weight.shape for each in unnamed.values()) == len(alike) == 1:
            found[name] = alike[0].data
    return found
