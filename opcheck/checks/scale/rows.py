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
    width: int  # the elements of a row
    first: torch.Tensor | None  # its first period, unless that depends on the length, as a mean's gradient does


@dataclass
class Repeater:
    inputs: Callable[[], dict[str, Any]]  # of a call with two periods of rows
    invoke: Callable[[dict[str, Any]], Any]
    dims: Mapping[str, int]  # of the inputs that have those rows
    scalars: Callable[[int], Any]  # the integer arguments that go with a length
    mutated: Sequence[str]
    leaves: Sequence[str]

    def results(self, length: int, other_rows: bool = False) -> dict[str, torch.Tensor]:
        """With the first period repeated to a length. With `other_rows`, the second is what follows it."""
        given = self.inputs() | self.scalars(length)
        for name, dim in self.dims.items():
            first, second = (given[name].narrow(dim, start, PERIOD) for start in (0, PERIOD))
            given[name] = repeated(second if other_rows else first, dim, length, given[name].dim_order())
            given[name].narrow(dim, 0, PERIOD).copy_(first)
        wanted = [given[name].requires_grad_() for name in self.leaves]
        found = {name: t for name, t in tensors_in(self.invoke(given), "output").items() if is_plain(t)}
        if not wanted:
            return found | {f"updated {name}": given[name] for name in self.mutated if given[name] is not None}
        sources = [result for result in found.values() if result.requires_grad]
        seeds = [_repeating_gradient(source, length) for source in sources]
        gradients = torch.autograd.grad(sources, wanted, seeds, materialize_grads=True)
        return {f"gradient of {name}": gradient for name, gradient in zip(self.leaves, gradients)}

    def find_rows(self, length: int, step: int) -> dict[str, Rows]:
        """The results that repeat at a short length, and whose first rows ignore the others."""
        usual, changed, longer = self.results(length), self.results(length, True), self.results(length + step)
        rows = {}
        for name, result in usual.items():
            dims = [dim for dim, sizes in enumerate(zip(result.shape, longer[name].shape)) if sizes[0] != sizes[1]]
            if len(dims) != 1 or result.shape[dims[0]] != length or changed[name].shape != result.shape:
                continue
            [dim] = dims
            first, beside_others, of_longer = (each[name].narrow(dim, 0, PERIOD) for each in (usual, changed, longer))
            if not (unlike(result, repeated(first, dim, length)).any() or unlike(beside_others, first).any()):
                # Any change at all here would be a large one at a great length.
                is_fixed = torch.equal(widen(of_longer), widen(first))
                rows[name] = Rows(dim, result.numel() // length, first.detach().clone() if is_fixed else None)
        return rows


def repeated(block: torch.Tensor, dim: int, length: int, order: Sequence[int] | None = None) -> torch.Tensor:
    shape = [length if index == dim else size for index, size in enumerate(block.shape)]
    whole = torch.empty_permuted(shape, list(order or range(len(shape))), dtype=block.dtype, device=block.device)
    count, rest = divmod(length, PERIOD)
    whole.narrow(dim, 0, count * PERIOD).unflatten(dim, (count, PERIOD)).copy_(block.detach().unsqueeze(dim))
    whole.narrow(dim, count * PERIOD, rest).copy_(block.detach().narrow(dim, 0, rest))
    return whole


def _repeating_gradient(result: torch.Tensor, length: int) -> torch.Tensor:
    if length not in result.shape:
        return torch.ones_like(result)
    dim = result.shape.index(length)
    return repeated(incoming_gradient(result.narrow(dim, 0, PERIOD), "contiguous"), dim, length)


def first_difference(results: Mapping[str, torch.Tensor], rows: Mapping[str, Rows], length: int) -> str | None:
    for name, each in rows.items():
        result, dim = results[name].detach(), each.dim
        if result.shape[dim] != length:
            return f"{name} has {result.shape[dim]:,} rows, expected {length:,}"
        first = result.narrow(dim, 0, PERIOD)
        if each.first is not None and unlike(first, each.first).float().mean() > 0.25:
            return f"the first rows of {name} differ from what they are in a short call"
        count = min(max(PIECE // first.numel(), 1) * PERIOD, length)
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
                return f"{name}{place}: {values} as in row {place[dim] % PERIOD}, which has the same inputs"
    return None
