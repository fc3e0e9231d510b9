"""What `make` accepts near the example, and how much it loses."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.engine import Settings
from opcheck.errors import UsageError
from opcheck.model.spec import Spec
from opcheck.suites.subclass.twin import Maker, is_arithmetic, largest
from opcheck.support.tensors import widen
from opcheck.workers.limits import Died, OutOfTime
from opcheck.workers.subject import Subject

LENGTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128)
STYLES = ("shuffled", "random", "example")  # of values, the most varied first
LARGE = 2**14  # elements, past which a part of the example stands in for it


@dataclass(frozen=True)
class Survey:
    name: str  # of the subclass
    shape: tuple[int, ...]  # the example's, or that of a part of it
    lengths: list[list[int]]  # that each dimension may have
    squares: list[int]  # that the last two dimensions may have together
    style: str
    loss: float
    dtype: torch.dtype  # of activations


def like_example(example: torch.Tensor, style: str, drawn: torch.Tensor, _: Any, generator: Any) -> torch.Tensor:
    """Values of the drawn shape that keep the example's scale and its zeros, on which `make` may insist."""
    values = example
    for dim, length in enumerate(drawn.shape):
        values = values.index_select(dim, torch.arange(length) % values.shape[dim])
    if style == "example" or not is_arithmetic(example.dtype):
        return values
    if style == "shuffled":
        values = values[torch.randperm(len(values), generator=generator)]
    if not example.any():
        return drawn
    scale = example[example != 0].double().square().mean().sqrt()
    return torch.where(values != 0, drawn.double() * scale, 0).to(drawn.dtype)


def unlike_example(example: torch.Tensor, style: str, drawn: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Values that differ from `like_example`'s in sign and scale even for the same seed, so that a copy shows."""
    values = like_example(example, style, drawn.flip(0) * 2, *rest)
    return -values if values.dtype.is_signed else values.flip(0)


def survey(make: Callable[..., Any], to_dense: Any, example: torch.Tensor, settings: Settings) -> Survey:
    """It runs in a worker, since `make` may crash on a shape that it was never meant for."""
    spec = Spec(make, args={"to_dense": to_dense})
    # As bytes: between processes, torch would send a tensor through shared memory.
    data = example.contiguous().view(-1).view(torch.uint8).numpy()
    task = functools.partial(_survey, data, example.dtype, example.shape)
    limits = replace(settings.limits, seconds=10 * settings.timeout)  # it calls `make` about a hundred times
    try:
        with settings.workers(spec) as workers:
            [answer] = workers.new().run(task, limits)
    except Died as death:
        raise UsageError(f"on a shape near the example's, make {death}") from None
    except OutOfTime:
        raise UsageError("the time budget ran out before any call was checked") from None
    if isinstance(answer, str):
        raise UsageError(answer)
    return answer


def _survey(data: Any, dtype: torch.dtype, shape: torch.Size, subject: Subject) -> Iterator[Survey | str]:
    maker = Maker(subject.spec.op, subject.spec.args["to_dense"])
    try:
        yield _Surveyor(maker, torch.tensor(data).view(dtype).view(shape), subject.device).survey()
    except UsageError as error:
        yield str(error)


class _Surveyor:
    def __init__(self, maker: Maker, example: torch.Tensor, device: str) -> None:
        self.maker, self.example, self.device = maker, example, device

    def survey(self) -> Survey:
        made = self.made_from_example()
        shape = next(shape for shape in self.parts() if self.accepts(shape, "example"))
        self.example = self.example[tuple(map(slice, shape))]
        own_loss = self.loss(shape, "example")
        # Other values must survive about as well, or `make` relies on a structure that it does not check.
        style = next(
            style
            for style in STYLES
            if self.accepts(shape, style) and self.loss(shape, style) <= max(0.25, 2 * own_loss)
        )
        accepts = functools.partial(self.accepts, style=style)
        lengths = [
            [n for n in sorted({*LENGTHS, own}) if n <= 2 * max(shape) and accepts((*shape[:i], n, *shape[i + 1 :]))]
            for i, own in enumerate(shape)
        ]
        candidates = sorted({*LENGTHS[1:], *shape[-2:]}) if len(shape) > 1 else []
        squares = [n for n in candidates if 1 < n <= max(*shape, 2) and accepts((*shape[:-2], n, n))]
        loss = max(own_loss, self.loss(shape, style))
        dtype = made.dtype if is_arithmetic(made.dtype) else self.example.dtype
        return Survey(type(made).__name__, shape, lengths, squares, style, loss if loss > 1e-6 else 0.0, dtype)

    def made_from_example(self) -> torch.Tensor:
        try:
            made = self.maker.make(self.example.to(self.device, copy=True))
        except Exception as error:
            raise UsageError(f"make raises on the example: {type(error).__name__}: {error}") from None
        if not isinstance(made, torch.Tensor) or type(made) in (torch.Tensor, torch.nn.Parameter):
            raise UsageError(f"make must return an instance of a tensor subclass, not a {type(made).__name__}")
        try:
            self.maker.dense(made)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"the example has no dense form ({cause}); pass a to_dense that gives it") from None
        return made

    def parts(self) -> Iterator[tuple[int, ...]]:
        """Shapes to work at, the best first."""
        shape = tuple(self.example.shape)
        for cap in (32, 64, 128, 256, 512, 1024) if math.prod(shape) > LARGE else ():
            for caps in itertools.product((cap, 2 * cap), repeat=min(len(shape), 2)):
                yield tuple(map(min, shape, (cap,) * (len(shape) - 2) + caps))
        yield shape

    def values(self, shape: Sequence[int], style: str) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randn(shape, generator=generator).to(self.example.dtype)
        return like_example(self.example, style, drawn, None, generator).to(self.device)

    def accepts(self, shape: Sequence[int], style: str) -> bool:
        try:
            self.maker.make(self.values(shape, style))
        except Exception:
            return False
        return True

    def loss(self, shape: Sequence[int], style: str) -> float:
        """The largest error among the entries that are kept: pruning drops some, and is exact on the rest."""
        values = self.values(shape, style)
        try:
            stored = widen(self.maker.twins(values.clone())[1]).double()
            return largest((stored - widen(values))[stored != 0]) / (largest(values) or 1)
        except Exception:  # the probe of `make` reports it
            return 0.0
