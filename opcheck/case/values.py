"""A tensor's values: a seeded recipe, which is cheap to draw, or explicit numbers, which shrink well."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.support.tensors import inexact

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Fill:
    kind: str = "normal"
    seed: int = 0
    low: float | None = None
    high: float | None = None  # inclusive
    pattern: str | None = None
    sentinel: int | None = None
    is_saved: bool = False  # saved cases and scripts hold the recipe, since its numbers are too many


@dataclass(frozen=True)
class Explicit:
    data: bytes  # the elements in row-major order

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Explicit:
        copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        copy.view(tensor.shape).copy_(tensor.detach())
        return cls(copy.view(torch.uint8).numpy().tobytes())


@functools.lru_cache(maxsize=32)
def realise(values: Fill | Explicit, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous CPU tensor. It is shared, so do not write to it."""
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    if isinstance(values, Explicit):
        return torch.frombuffer(bytearray(values.data), dtype=dtype).view(shape)
    source = _Source(shape, dtype, values.seed)
    drawn = _floats(values, source) if inexact(dtype) else _integers(values, source)
    if values.pattern:
        drawn = PATTERNS[values.pattern](drawn, source, values)
    if values.sentinel is not None and values.kind not in ("normal", "counting"):  # plain values stay plain
        drawn = drawn.masked_fill(source.uniform() < source.one_of(0.2, 0.5, 0.9), values.sentinel)
    return drawn.to(dtype).contiguous()


class _Source:
    """Seeded float64 randomness of one shape, apart from torch's global generator."""

    def __init__(self, shape: Shape, dtype: torch.dtype, seed: int) -> None:
        self.shape, self.dtype, self.seed = shape, dtype, seed
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self) -> torch.Tensor:
        return torch.randn(self.shape, dtype=torch.float64, generator=self.generator)

    def uniform(self, shape: Shape | None = None) -> torch.Tensor:
        return torch.rand(self.shape if shape is None else shape, dtype=torch.float64, generator=self.generator)

    def one_of(self, *choices: Any) -> Any:
        return choices[self.seed % len(choices)]

    def few(self, trailing: int = 0) -> torch.Tensor:
        """A mask of at least one place and about one in twenty, each covering the `trailing` last dimensions."""
        kept = max(len(self.shape) - trailing, 0)
        noise = self.uniform(self.shape[:kept] + (1,) * (len(self.shape) - kept))
        return noise <= max(float(noise.min()), 0.05 if self.seed % 2 else 0.0)

    def ranks(self, trailing: int) -> torch.Tensor:
        """A random permutation of 0, 1, 2, ... over the `trailing` last dimensions."""
        return self.uniform().reshape(*self.shape[:-trailing], -1).argsort(-1).view(self.shape)

    def index(self) -> torch.Tensor:
        return torch.arange(math.prod(self.shape), dtype=torch.float64).view(self.shape)


# Magnitudes stop well short of float32's range: past it, correct kernels overflow too.
_KINDS: dict[str, Callable[[_Source], torch.Tensor]] = {
    "normal": lambda s: s.normal(),
    "integers": lambda s: (s.uniform() * s.one_of(5, 3, 9)).floor() - s.one_of(2, 1, 4),
    "positive": lambda s: s.uniform() + 0.5,
    "negative": lambda s: -(s.uniform() + 0.5) * s.one_of(1, 200, 30_000),
    "large": lambda s: s.normal() * s.one_of(300, 40, 10_000),
    "zeros": lambda s: torch.where(s.ranks(1) % 4 < s.one_of(1, 2), s.normal(), s.normal() * 0),
    "nan": lambda s: s.normal().masked_fill(s.few(), math.nan),
    "infinite": lambda s: torch.where(s.few(), s.one_of(s.normal(), -1.0, 1.0) * s.uniform() * math.inf, s.normal()),
    "zero_rows": lambda s: s.normal().masked_fill(s.few(s.one_of(1, 1, 2)), 0.0),
    "special_rows": lambda s: s.normal().masked_fill(s.few(1), s.one_of(-math.inf, math.inf, -math.inf, math.nan)),
    "masked": lambda s: s.normal().masked_fill(s.index() % max(s.shape[-1:] or (1,)) < _prefix(s), -math.inf),
    "constant": lambda s: torch.full(s.shape, s.one_of(1.0, 0.0, -3.0, 0.1), dtype=torch.float64),
    "peaks": lambda s: s.normal().clamp(-1.5, 1.5),
    "halves": lambda s: (s.normal() * s.one_of(6, 2)).round() / 2,
    "shifted": lambda s: s.normal() + s.one_of(1000, -1000, 100),
    "tiny": lambda s: s.normal() * s.one_of(1e-4, 1e-2, 1e-7),
    "outlier": lambda s: torch.where(s.few(), s.normal().sign() * s.one_of(1000, 60_000), s.normal()),
    "one_hot": lambda s: s.normal() * (s.ranks(s.one_of(2, 1)) == 0),
    "counting": lambda s: s.index() % 97 + 1,
    "blocks": lambda s: s.normal().masked_fill(s.uniform() < 0.125, 0.0) * _block_scales(s),
}
KINDS = tuple(_KINDS)
FINITE = tuple(kind for kind in KINDS if kind not in ("nan", "infinite", "special_rows", "masked"))


def _prefix(source: _Source) -> torch.Tensor:
    """For each row, a length that leaves its last element out."""
    width = source.shape[-1] if source.shape else 1
    return (source.uniform((*source.shape[:-1], 1) if source.shape else ()) * width).floor()


def _block_scales(source: _Source) -> torch.Tensor:
    """From 1 down to 2^-24, so that a quantiser's scale for some blocks is subnormal beside the others', or is 0."""
    block = source.index() // source.one_of(32, 128, 16)
    return 2 ** -(block * 7 % 25)


def _floats(fill: Fill, source: _Source) -> torch.Tensor:
    values = _KINDS[fill.kind](source)
    if source.dtype.itemsize == 1 and fill.kind == "counting":  # an 8-bit format has so few values that all are tried
        values = (source.index() % 256).byte().view(source.dtype).double().nan_to_num(1, 1, 1).clamp(-(2**16), 2**16)
    if fill.low is not None and fill.high is not None:
        inside = (values >= fill.low) & (values <= fill.high)
        values = torch.where(inside, values, fill.low + (fill.high - fill.low) * source.uniform())
    elif fill.low is not None:
        values = torch.where(values < fill.low, 2 * fill.low - values, values)
    elif fill.high is not None:
        values = torch.where(values > fill.high, 2 * fill.high - values, values)
    limit = torch.finfo(source.dtype).max
    least, most = values.aminmax()
    if not -limit <= least <= most <= limit:
        values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
    if source.dtype.is_complex:  # complex arithmetic has no agreed rules for infinities
        return torch.complex(values.nan_to_num(0, 0, 0), _KINDS[fill.kind](source).nan_to_num(0, 0, 0))
    return values


def integer_range(fill: Fill, dtype: torch.dtype) -> tuple[int, int]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.iinfo(dtype)
    low = max(int(fill.low if fill.low is not None else min(-100, fill.high or 0)), info.min)
    return low, max(low, min(int(fill.high if fill.high is not None else max(100, low + 100)), info.max))


def _integers(fill: Fill, source: _Source) -> torch.Tensor:
    low, high = integer_range(fill, source.dtype)

    def between(low: int, high: int, shape: Shape | None = None) -> torch.Tensor:
        return (source.uniform(shape) * (high - low + 1)).long().clamp(max=high - low) + low

    origin = min(max(0, low), high)
    match fill.kind:
        case "integers" | "halves" | "tiny":
            return between(max(low, origin - 2), min(high, origin + 2))
        case "constant":
            return torch.full(source.shape, source.one_of(high, origin, int(between(low, high, ()))))
        case "large" | "peaks" | "outlier":
            return torch.where(source.uniform() < 0.5, low, high)
        case "zeros" | "one_hot":
            return between(low, high).masked_fill(source.uniform() < 0.7, origin)
        case "zero_rows" | "special_rows":
            return between(low, high).masked_fill(source.few(1), source.one_of(origin, high))
        case "shifted":  # large neighbours, which a float cannot tell apart
            return between(max(low, high - 8), high)
        case "positive":
            return between(origin, high)
        case "negative":
            return between(low, origin)
        case "counting":
            return source.index().long() % min(high - origin + 1, 97) + origin
    return between(low, high)


def _two_four(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    """At most two non-zeros in each four along the last dimension; some groups hold one or none."""
    groups = (*values.shape[:-1], -(-values.shape[-1] // 4))
    kept = torch.where(source.uniform((*groups, 1)) < 0.8, 2, (source.uniform((*groups, 1)) < 0.5).long())
    keep = source.uniform((*groups, 4)).argsort(-1) < (2 if fill.kind == "counting" else kept)
    return torch.where(keep.flatten(-2)[..., : values.shape[-1]], values, 0)


def _unique(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    low, high = integer_range(fill, source.dtype)
    count = min(high - low + 1, 4 * values.shape[-1] + 64)
    shuffled = source.uniform((*values.shape[:-1], max(count, values.shape[-1]))).argsort(-1)
    if fill.kind in ("constant", "peaks"):  # as when every token takes the same experts
        shuffled = shuffled.reshape(-1, shuffled.shape[-1])[0].expand_as(shuffled).clone()
    return shuffled[..., : values.shape[-1]] + low


def _all_unique(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    return _unique(values.flatten(), source, fill).view(values.shape)


def _offsets(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    low, high = integer_range(fill, source.dtype)
    values = values.sort(-1).values
    values[..., -1], values[..., 0] = high, low
    return values


def _ends(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    values = values.sort(-1).values
    values[..., -1] = integer_range(fill, source.dtype)[1]
    return values


def _starts(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    values = values.sort(-1).values
    values[..., 0] = integer_range(fill, source.dtype)[0]
    return values


def _lengths(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    return _offsets(torch.cat([values[..., :1], values], -1), source, fill).diff()


def _probabilities(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    """Zeros and masked places get none, unless their whole row is such."""
    impossible = (values == 0) | values.isneginf()
    impossible &= ~impossible.all(-1, keepdim=True)
    return values.nan_to_num(0.0, 0.0, 0.0).masked_fill(impossible, -math.inf).softmax(-1)


def _log_probabilities(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).log_softmax(-1)


def _unit_rows(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    values = values.nan_to_num(1.0, 1.0, -1.0)
    values = values.masked_fill((values == 0).all(-1, keepdim=True), 1.0)
    return values / values.norm(dim=-1, keepdim=True)


def _repeated_halves(values: torch.Tensor, source: _Source, fill: Fill) -> torch.Tensor:
    return values[..., torch.arange(values.shape[-1]) % max(values.shape[-1] // 2, 1)]


def _well_conditioned(values: torch.Tensor) -> torch.Tensor:
    values = values.nan_to_num(0.0, 0.0, 0.0)
    values = values / (values.abs().max() * values.shape[-1] + 1)
    return values + 2 * torch.eye(*values.shape[-2:], dtype=values.dtype)


UNIQUE_PATTERNS = ("unique", "all_unique", "increasing")
TOTALLING_PATTERNS = ("offsets", "lengths", "ends")  # `high` is what they reach or add up to
MATRIX_PATTERNS = ("lower", "upper", "positive_definite")
PATTERNS: dict[str, Callable[[torch.Tensor, _Source, Fill], torch.Tensor]] = {
    "two_four": _two_four,
    "sorted": lambda values, *_: values.nan_to_num().sort(-1).values,
    "unique": _unique,
    "all_unique": _all_unique,  # over the whole tensor
    "increasing": lambda *args: _unique(*args).sort(-1).values,
    "ends": _ends,  # sorted, up to `high`
    "starts": _starts,  # sorted, from `low`
    "offsets": _offsets,  # sorted, from `low` to `high`
    "lengths": _lengths,  # adding up to `high`
    "probabilities": _probabilities,
    "log_probabilities": _log_probabilities,
    "unit_rows": _unit_rows,
    "repeated_halves": _repeated_halves,
    "repeated_pairs": lambda values, *_: values[..., torch.arange(values.shape[-1]) // 2 * 2],
    "whole": lambda values, *_: values.nan_to_num(0, 0, 0).round(),
    "lower": lambda values, *_: _well_conditioned(values).tril(),
    "upper": lambda values, *_: _well_conditioned(values).triu(),
    "positive_definite": lambda values, *_: _well_conditioned(values + values.mH),
}
