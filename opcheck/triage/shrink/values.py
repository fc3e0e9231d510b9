"""Simplifying the values of a failing case. They are edited, since drawing anew would lose the one that matters."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opcheck.case import Call, Dense, Sparse
from opcheck.inputs.edits import refilled, refilled_input
from opcheck.support.tensors import inexact, widen
from opcheck.triage.shrink.state import Shrinking

PIECES = (1, 2, 4, 8, 16)  # values are removed in this many runs; finer ones are not worth their attempts


def simplify_values(shrinking: Shrinking) -> None:
    spec = shrinking.spec
    inputs = [_Input(shrinking, index, name) for name in spec.tensors for index in range(len(shrinking.case.calls))]
    inputs = [each for each in inputs if each.name in each.call.tensors]
    for each in inputs:
        each.drop_entries()
    # Most faults do not depend on values, and 1, 2, 3, ... shows best where each element went.
    if shrinking.attempt(
        shrinking.case.with_calls(*(refilled(spec, call, "counting") for call in shrinking.case.calls))
    ):
        return
    for each in inputs:
        if each.count_up() or not each.takes_any_values or each.fill_mask():
            continue
        each.round()
        each.zero_runs()


class _Input:
    """One tensor of one call, as it is in the smallest case so far."""

    def __init__(self, shrinking: Shrinking, index: int, name: str) -> None:
        self.shrinking, self.index, self.name = shrinking, index, name
        self.param = shrinking.spec.tensors[name]

    @property
    def call(self) -> Call:
        return self.shrinking.case.calls[self.index]

    @property
    def tensor(self) -> Dense | Sparse:
        return self.call.tensors[self.name]

    @property
    def takes_any_values(self) -> bool:
        return self.param.pattern in (None, "two_four") and self.param.low is None and self.param.high is None

    def attempt(self, tensor: Dense | Sparse) -> bool:
        calls = list(self.shrinking.case.calls)
        calls[self.index] = self.call.with_inputs({self.name: tensor})
        return self.shrinking.attempt(self.shrinking.case.with_calls(*calls))

    def drop_entries(self) -> None:
        while isinstance(self.tensor, Sparse) and any(map(self.attempt, _with_fewer_entries(self.tensor))):
            pass

    def count_up(self) -> bool:
        return self.attempt(refilled_input(self.param, self.tensor, self.call.sizes, "counting", 0))

    def fill_mask(self) -> bool:
        """A fault that goes by how many elements a mask selects needs the least room when it selects them all."""
        tensor = self.tensor
        return tensor.dtype == torch.bool and self.attempt(tensor.with_values(torch.ones_like(tensor.tensor())))

    def round(self) -> None:
        tensor = self.tensor
        if inexact(tensor.dtype) and not tensor.dtype.is_complex:
            for decimals in (0, 1, 2):
                if self.attempt(tensor.with_values(widen(tensor.tensor()).round(decimals=decimals).to(tensor.dtype))):
                    return

    def zero_runs(self) -> None:
        count = self.tensor.tensor().numel()
        for pieces in PIECES:
            length = max(count // pieces, 1)
            for start in range(0, count, length):
                values = self.tensor.tensor().clone(memory_format=torch.contiguous_format)
                values.view(-1)[start : start + length] = 0
                self.attempt(self.tensor.with_values(values))


def _with_fewer_entries(tensor: Sparse) -> Iterator[Sparse]:
    """Each matrix of a compressed batch loses the same positions, so that their counts stay equal."""
    count = tensor.values.shape[len(tensor.batch)]  # in each matrix
    if count <= 1:
        return
    for length in dict.fromkeys(max(count // pieces, 1) for pieces in PIECES[1:]):
        for start in range(0, count, length):
            kept = [row for row in range(len(tensor.entries)) if not start <= row % count < start + length]
            if len(kept) < len(tensor.entries):
                yield tensor.with_entries([tensor.entries[row] for row in kept], tensor.tensor()[kept])
