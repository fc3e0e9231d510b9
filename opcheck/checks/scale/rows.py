"""Repeating rows and comparing the copies, on the device. Repro scripts embed this, so it uses torch alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.support.tensors import is_plain, tensors_in, unlike, widen
from opcheck.trial.backward import incoming_gradient

PERIOD = 7  # rows; an offset that wraps around at a power of two then lands on another of them
PIECE = 2**26  # elements that are compared at a time


@dataclass
class Rows:
    """A result whose rows each depend on their own rows of the inputs."""

    dim: int
    period: int  # its rows in one period
    width: int  # the elements that one more of the length adds to it
    first: torch.Tensor | None  # its first period, unless that depends on the length, as a mean's gradient does


@dataclass
class Repeater:
    inputs: Callable[[], dict[str, Any]]  # of a call with two periods of rows
    invoke: Callable[[dict[str, Any]], Any]
    period: int  # as a length
    dims: Mapping[str, tuple[int, int]]  # of each input that grows with the length, and its rows in one period
    scalars: Callable[[int], Any]  # the integer arguments that go with a length
    mutated: Sequence[str]
    leaves: Sequence[str]

    def results(self, length: int, other_rows: bool = False) -> dict[str, torch.Tensor]:
        """With the first period repeated to a length. With `other_rows`, the second is what follows it."""
        given = self.inputs() | self.scalars(length)
        for name, (dim, period) in self.dims.items():
            first, second = (given[name].narrow(dim, start, period) for start in (0, period))
            rows = length * period // self.period
            given[name] = repeated(second if other_rows else first, dim, rows, given[name].dim_order())
            given[name].narrow(dim, 0, period).copy_(first)
        wanted = [given[name].requires_grad_() for name in self.leaves]
        found = {name: t for name, t in tensors_in(self.invoke(given), "output").items() if is_plain(t)}
        if not wanted:
            return found | {f"updated {name}": given[name] for name in self.mutated if given[name] is not None}
        sources = [result for result in found.values() if result.requires_grad]
        seeds = [_repeating_gradient(source, length, self.period) for source in sources]
        gradients = torch.autograd.grad(sources, wanted, seeds, materialize_grads=True)
        return {f"gradient of {name}": gradient for name, gradient in zip(self.leaves, gradients)}

    def find_rows(self, length: int, step: int) -> dict[str, Rows]:
        """The results that repeat at a short length, and whose first rows ignore the others."""
        usual, changed, longer = self.results(length), self.results(length, True), self.results(length + step)
        rows = {}
        for name, result in usual.items():
            dims = [dim for dim, sizes in enumerate(zip(result.shape, longer[name].shape)) if sizes[0] != sizes[1]]
            if len(dims) != 1 or changed[name].shape != result.shape:
                continue
            [dim] = dims
            period, rest = divmod(result.shape[dim] * self.period, length)
            if rest or not period or longer[name].shape[dim] * length != result.shape[dim] * (length + step):
                continue
            first, beside_others, of_longer = (each[name].narrow(dim, 0, period) for each in (usual, changed, longer))
            repeats = not unlike(result, repeated(first, dim, result.shape[dim])).any()
            if repeats and not unlike(beside_others, first).any():
                # Any change at all here would be a large one at a great length.
                kept = first.detach().clone() if torch.equal(widen(of_longer), widen(first)) else None
                rows[name] = Rows(dim, period, -(-result.numel() // length), kept)
        return rows


def repeated(block: torch.Tensor, dim: int, length: int, order: Sequence[int] | None = None) -> torch.Tensor:
    shape = [length if index == dim else size for index, size in enumerate(block.shape)]
    whole = torch.empty_permuted(shape, list(order or range(len(shape))), dtype=block.dtype, device=block.device)
    count, rest = divmod(length, period := block.shape[dim])
    whole.narrow(dim, 0, count * period).unflatten(dim, (count, period)).copy_(block.detach().unsqueeze(dim))
    whole.narrow(dim, count * period, rest).copy_(block.detach().narrow(dim, 0, rest))
    return whole


def _repeating_gradient(result: torch.Tensor, length: int, period: int) -> torch.Tensor:
    if length not in result.shape:
        return torch.ones_like(result)
    dim = result.shape.index(length)
    return repeated(incoming_gradient(result.narrow(dim, 0, period), "contiguous"), dim, length)


def first_difference(repeater: Repeater, rows: Mapping[str, Rows], at_length: int) -> str | None:
    results = repeater.results(at_length)
    for name, each in rows.items():
        result, dim, length = results[name].detach(), each.dim, at_length * each.period // repeater.period
        if result.shape[dim] != length:
            return f"{name} has {result.shape[dim]:,} rows, expected {length:,}"
        first = result.narrow(dim, 0, each.period)
        if each.first is not None and unlike(first, each.first).float().mean() > 0.25:
            return f"the first rows of {name} differ from what they are in a short call"
        count = min(max(PIECE // first.numel(), 1) * each.period, length)
        copies = repeated(first, dim, count)
        for start in range(0, length, count):
            got = result.narrow(dim, start, min(count, length - start))
            expected = copies.narrow(dim, 0, got.shape[dim])
            if got.itemsize > 1 and torch.equal(got, expected):
                continue
            if (wrong := unlike(got, expected).flatten()).any():
                place = [int(index) for index in torch.unravel_index(wrong.byte().argmax(), got.shape)]
                values = f"got {got[tuple(place)].item():.8g}, expected {expected[tuple(place)].item():.8g}"
                place[dim] += start
                return f"{name}{place}: {values} as in row {place[dim] % each.period}, which has the same inputs"
    return None
