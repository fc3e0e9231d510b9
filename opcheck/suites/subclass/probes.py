"""The ops of the suite's specs. Each makes an instance, does something to it and to its dense twin, and compares.

Most return the dense form of the instance that they began with, so that the engine sees whether that was disturbed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.checks.modes import Mode
from opcheck.model.endings import Fault
from opcheck.model.kinds import Wrong
from opcheck.suites.subclass.calls import named_call, product_dims, view_calls
from opcheck.suites.subclass.twin import (
    Maker,
    blaming,
    is_arithmetic,
    largest,
    on_twin,
    require_metadata,
    require_values,
    rounding,
)
from opcheck.support.tensors import differs, is_plain, widen

Recipe = tuple[Callable[..., Any], Callable[..., Any] | None, float]  # the arguments of a Maker


def dense_form(recipe: Recipe, w: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """The reference of every probe. Where it raises, `make` has refused the input."""
    return Maker(*recipe).twins(w)[1]


def made_shape(recipe: Recipe, w: torch.Tensor) -> list[int]:
    """The reference of `probe_make`, which cannot count on a dense form."""
    return list(Maker(*recipe).make(w).shape)


def probe_make(recipe: Recipe, w: torch.Tensor) -> list[int]:
    maker = Maker(*recipe)
    plain = on_twin(maker.make, w.clone(memory_format=torch.contiguous_format))
    with blaming("the dense form of make(w)", optional=False):
        values = maker.dense(plain)
    require_metadata("make(w)", plain, values, None)
    require_same(maker, "make(w), against make of a contiguous copy,", maker.make(w), values, None, largest(values))
    return list(plain.shape)


def probe_steps(
    recipe: Recipe, call: str | None, w: torch.Tensor, first: str | None = None, after: str | None = None
) -> torch.Tensor:
    maker = Maker(*recipe)
    made, twin = maker.twins(w)
    take_steps(maker, made, twin, [first, after, call])
    return maker.dense(made).to(twin.dtype)


def probe_sequence(recipe: Recipe, w: torch.Tensor, first: str | None, then: str | None, last: str) -> torch.Tensor:
    return probe_steps(recipe, last, w, first, then)


def probe_write(recipe: Recipe, call: str, w: torch.Tensor, source: torch.Tensor, after: str | None) -> torch.Tensor:
    maker = Maker(*recipe)
    made, start = maker.twins(w)
    made, twin = take_steps(maker, made, start.clone(), [after])
    other, values = on_twin(maker.twins, source)
    other, values = take_steps(maker, other, values, [after])
    expected = on_twin(named_call(call), twin, values, values)
    with blaming(call), torch.no_grad():
        got = named_call(call)(made, other, values.clone())
    require_same(maker, call, got, expected, made.dtype, max(largest(values), largest(start)))
    require_own_memory(call, got, other)
    require_same(maker, f"the source of {call}", other, values, None, largest(values))
    return start


def probe_product(
    recipe: Recipe, call: str, w: torch.Tensor, x: torch.Tensor, b: torch.Tensor | None, mode: str, after: str | None
) -> torch.Tensor:
    maker, product, mode = Maker(*recipe), named_call(call), Mode(mode)
    with torch.inference_mode(mode is Mode.INFERENCE_TENSORS):
        made, start = maker.twins(w)
        weight, twin = take_steps(maker, made, start, [after])
    summed, kept = (twin.shape[max(dim, -twin.dim())] if twin.dim() else 1 for dim in product_dims(call))
    x, b = fitted(x, summed, weight), None if b is None else fitted(b, kept, weight)
    wide = [None if t is None else widen(t.detach()).clone() for t in (twin, x, b)]
    expected = on_twin(product, *wide)
    what = call if mode is Mode.GRAD else f"{call} under {mode}"
    x = x.detach().requires_grad_(mode is Mode.GRAD)
    with blaming(what), mode.entered():
        got = product(weight, x, b)
    require_metadata(what, got, expected, x.dtype)
    with blaming(f"the dense form of {what}", optional=False):
        got = maker.dense(got)
    require_values(what, got, expected, product_bound(product, maker.loss, rounding(start, x), x.dtype, *wide))
    return maker.dense(made).to(start.dtype)


def fitted(tensor: torch.Tensor, length: int, weight: torch.Tensor) -> torch.Tensor:
    """An activation or a bias that goes with the weight, which an earlier step may have changed."""
    if tensor.shape[-1] != length:
        tensor = tensor[..., torch.arange(length) % tensor.shape[-1]]
    return tensor.to(weight.device, weight.dtype if is_arithmetic(weight.dtype) else tensor.dtype)


def product_bound(
    product: Callable[..., Any], loss: float, eps: float, dtype: torch.dtype, w: Any, x: Any, b: Any
) -> torch.Tensor:
    """The rule for multilinear ops, and for a lossy subclass the noise of quantizing either operand again."""
    terms = x.shape[-1]
    # The mean stands for what cancels inside a subclass that computes its values, as from factors.
    magnitude = product(w.abs() + w.abs().mean(), x.abs(), None if b is None else b.abs())
    bound = (2 * eps + (terms + 8) * torch.finfo(torch.float32).eps) * magnitude + torch.finfo(dtype).smallest_normal
    if loss:
        noise = 2 * min(max(loss, 0.015), 0.05) * largest(w) * largest(x) * math.sqrt(terms)
        gain = product(torch.ones_like(w), torch.ones_like(x), None if b is None else b * 0) / terms
        bound = bound + noise * gain
    return bound.masked_fill(magnitude > torch.finfo(dtype).max, math.inf)


def take_steps(
    maker: Maker, w: torch.Tensor, twin: torch.Tensor, steps: Sequence[str | None]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply each step to both tensors, and compare them after each."""
    scale, eps, done = largest(twin), rounding(twin), list[str]()
    for step in filter(None, steps):
        what = step + "".join(f", after {earlier}," for earlier in done[-1:])
        expected = on_twin(named_call(step), twin)
        with blaming(what):
            got = named_call(step)(w)
        eps = max(eps, rounding(expected))
        dtype = expected.dtype if w.dtype == twin.dtype else None
        require_same(maker, what, got, expected, dtype, scale * (1 + len(done)), eps)
        if any(step in calls for calls in view_calls().values()):
            require_possible_strides(what, named_call(step), w, got)
        elif any(word in step for word in ("clone", "copy")):
            require_own_memory(what, got, w)
        if any(word in step for word in ("deepcopy", "load", "flatten")) and type(got) is not type(w):
            raise Fault(Wrong.TYPE, f"{what} gives a {type(got).__name__}, not a {type(w).__name__}")
        w, twin, done = got, expected, [*done, step]
    return w, twin


def require_same(
    maker: Maker, what: str, got: Any, expected: torch.Tensor, dtype: torch.dtype | None, scale: float, eps: float = 0
) -> None:
    """A lossy subclass may encode the values again, and lose as much as `make` does."""
    require_metadata(what, got, expected, dtype)
    with blaming(f"the dense form of {what}"):
        values = maker.dense(got)
    exact = (4 * max(eps, rounding(expected)) * scale) if expected.is_floating_point() else 0.0
    try:
        require_values(what, values, expected, exact + min(2 * maker.loss, 0.25) * scale)
    except Fault:
        if not (maker.loss and is_encoded_again(maker, values, expected, exact)):
            raise


def is_encoded_again(maker: Maker, values: torch.Tensor, expected: torch.Tensor, bound: float) -> bool:
    try:
        again = maker.twins(expected.detach().contiguous())[1]
    except Exception:
        return False
    return again.shape == values.shape and not differs(values, again, bound).any()


def require_possible_strides(what: str, view: Callable[..., Any], w: torch.Tensor, got: torch.Tensor) -> None:
    """A wrapper may report a view's strides or those of a copy. Any others describe no tensor with its values."""

    def strides(t: torch.Tensor) -> list[tuple[int, int]]:
        return [(stride, size) for stride, size in zip(t.stride(), t.shape) if size > 1]

    def is_compact(t: torch.Tensor) -> bool:
        ordered = sorted(strides(t))
        return all(stride == math.prod(size for _, size in ordered[:i]) for i, (stride, _) in enumerate(ordered))

    if is_compact(w) and not is_compact(got):
        expected = view(torch.empty_strided(w.shape, w.stride()))
        if strides(got) != strides(expected):
            raise Fault(
                Wrong.STRIDES, f"{what} has the strides {got.stride()}, and a dense view has {expected.stride()}"
            )


def require_own_memory(what: str, got: torch.Tensor, original: torch.Tensor) -> None:
    """Copies may share a part that never changes, such as a table, but not everything."""

    def storages(t: torch.Tensor) -> set[int]:
        if is_plain(t):
            return {t.untyped_storage().data_ptr()} - {0}
        return {pointer for part in vars(t).values() if isinstance(part, torch.Tensor) for pointer in storages(part)}

    if storages(got) and storages(got) <= storages(original):
        raise Fault(Wrong.ALIASING, f"{what} shares all its memory with the tensor that it copied")
