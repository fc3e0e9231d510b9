"""Running the same rows in batches of other sizes. Repro scripts embed this, so it uses torch alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.support.tensors import is_plain, other_bits, tensors_in


@dataclass
class Batches:
    """A pool of rows that are like those of one call, from which batches are taken."""

    inputs: Callable[[], dict[str, Any]]
    invoke: Callable[[dict[str, Any]], Any]
    axes: Mapping[str, int]
    free: Sequence[str]  # those of the inputs whose values may stand in any order
    scalars: Callable[[int], Any]  # the integer arguments that go with a batch size
    mutated: Sequence[str]
    leaves: Sequence[str]  # their gradients are the results, if there are any
    count: int

    def __post_init__(self) -> None:
        given, self.generator = self.inputs(), torch.Generator().manual_seed(0)
        self.pool = {name: self._more_rows(given[name], axis, name in self.free) for name, axis in self.axes.items()}
        self.incoming: dict[str, torch.Tensor] = {}
        self.result_axes: dict[str, int] = {}

    def _more_rows(self, tensor: torch.Tensor, axis: int, is_free: bool) -> torch.Tensor:
        rows = tensor.index_select(axis, torch.arange(self.count, device=tensor.device) % tensor.shape[axis])
        if not is_free:
            return rows
        places = torch.randint(tensor.numel(), rows.shape, generator=self.generator)
        rows = tensor.flatten()[places.to(tensor.device)]
        if rows.itemsize == 1 or rows.is_complex() or not tensor.min() < 0 < tensor.max():  # it may have a range
            return rows
        # Some rows get a peak, since a tile may choose its path or its scale by all of its rows.
        peaks = torch.randint(rows.numel(), (self.count // 8,), generator=self.generator).to(rows.device)
        return rows.put(peaks, 16 * rows.take(peaks))

    def forward(self, rows: torch.Tensor) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        given = self.inputs() | self.scalars(len(rows))
        for name, pool in self.pool.items():
            batch = pool.index_select(self.axes[name], rows.to(pool.device))
            order = given[name].dim_order()
            given[name] = batch.new_empty_strided(batch.shape, _strides(batch, order)).copy_(batch)
        for name in self.leaves:
            given[name].requires_grad_()
        found = {name: t for name, t in tensors_in(self.invoke(given), "output").items() if is_plain(t)}
        return given, found | {f"updated {name}": given[name] for name in self.mutated if given[name] is not None}

    def find_axes(self, one: int, other: int) -> None:
        """A result has rows if one of its sizes follows the batch."""
        few, more = (self.forward(torch.arange(size))[1] for size in (one, other))
        for name, result in few.items():
            axes = [axis for axis, sizes in enumerate(zip(result.shape, more[name].shape)) if sizes == (one, other)]
            self.result_axes |= {name: axes[0]} if len(axes) == 1 else {}

    def results(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """For a batch of these rows of the pool. Each result has its rows first."""
        given, found = self.forward(rows)
        found = {name: found[name].movedim(axis, 0) for name, axis in self.result_axes.items()}
        if not self.leaves:
            return found
        sources = {name: result for name, result in found.items() if result.requires_grad}
        for name, result in sources.items():
            if name not in self.incoming:
                self.incoming[name] = torch.randn(self.count, *result.shape[1:], generator=self.generator).to(result)
        seeds = [self.incoming[name][rows.to(result.device)] for name, result in sources.items()]
        wanted = [given[name] for name in self.leaves]
        gradients = torch.autograd.grad([*sources.values()], wanted, seeds, materialize_grads=True)
        return {f"gradient of {n}": each.movedim(self.axes[n], 0) for n, each in zip(self.leaves, gradients)}

    def difference(self, whole: dict[str, torch.Tensor], size: int, batches: int) -> str:
        """Between the results for the whole pool, and those for so many batches of its rows in another order."""
        for rows in torch.randperm(self.count, generator=self.generator).split(size)[
            : min(batches, self.count // size)
        ]:
            for name, got in self.results(rows).items():
                if difference := other_bits(got, whole[name][rows.to(got.device)]):
                    other = f"one of {self.count:,}" if size != self.count else "the same rows in another order"
                    return f"in a batch of {size:,} and in {other}, {name}{difference}"
        return ""


def _strides(tensor: torch.Tensor, order: Sequence[int]) -> tuple[int, ...]:
    return torch.empty_permuted(tensor.shape, list(order), device="meta").stride()
