"""Grids of cells that show where an input lies in memory, and where an output is wrong."""

from __future__ import annotations

import math

import numpy
import torch

from opcheck.case import Dense, Sparse
from opcheck.model.outcome import Mismatch
from opcheck.report.digest import Picture
from opcheck.support.tensors import differs, widen

MEMORY_CELLS = 96
MAP_ROWS, MAP_COLUMNS = 32, 64
LABELLED_ROWS, LABELLED_COLUMNS = 8, 8  # a map this small has the values in its cells
SHADES = 6

_INDEX_NAMES = {"o": ["indices"], "r": ["crow_indices", "col_indices"], "c": ["ccol_indices", "row_indices"]}


def _cell(style: str, label: str = "", title: str = "") -> dict[str, str]:
    return {"style": style, "label": label, "title": title}


def memory(name: str, tensor: Dense | Sparse) -> list[Picture]:
    """One picture for each buffer of an input."""
    if isinstance(tensor, Dense):
        return [_buffer(name, tensor)]
    parts = zip([*_INDEX_NAMES[tensor.format[-1]], "values"], [*tensor.indices(), tensor.values])
    return [_buffer(f"{name}.{part}", buffer) for part, buffer in parts]


def _buffer(name: str, dense: Dense) -> Picture:
    """The buffer from its start. Each cell has the index of the element that it holds, shaded by row."""
    dims = list(zip(dense.shape, dense.strides))
    span = dense.layout.offset + 1 + sum((size - 1) * stride for size, stride in dims) if dense.numel else 0
    held: dict[int, tuple[int | str, ...]] = {dense.layout.offset: ()}
    for size, stride in dims:
        steps = {i * stride: i for i in range(min(size, MEMORY_CELLS))} if stride or size == 1 else {0: "*"}
        held = {at + by: (*index, i) for at, index in held.items() for by, i in steps.items() if at + by < MEMORY_CELLS}
    rows = sorted({index[:-1] for index in held.values()})
    cells = []
    for address in range(min(span, MEMORY_CELLS)):
        if (index := held.get(address)) is None:
            cells.append(_cell("gap", title=f"{address}: not part of {name}"))
        else:
            label = ",".join(map(str, index))
            cells.append(_cell(f"row{rows.index(index[:-1]) % SHADES}", label, f"{address}: {name}[{label}]"))
    note = f"The first {MEMORY_CELLS} of {span:,} places." if span > MEMORY_CELLS else ""
    return {"title": f"{name}: {dense.describe()}", "cells": cells, "note": note if span else "It has no elements."}


def difference(mismatch: Mismatch) -> Picture:
    """The output as a matrix, its leading dimensions stacked. A cell of a large one stands for a block."""
    got, expected, bound = (widen(each.tensor()) for each in (mismatch.got, mismatch.expected, mismatch.bound))
    wrong = differs(got, expected, bound)
    width = got.shape[-1] if got.dim() else 1
    places = torch.arange(got.numel()).view(got.numel() // max(width, 1), width)
    tall, wide = (max(math.ceil(size / most), 1) for size, most in zip(places.shape, (MAP_ROWS, MAP_COLUMNS)))
    labelled = len(places) <= LABELLED_ROWS and width <= LABELLED_COLUMNS

    def cell(block: torch.Tensor) -> dict[str, str]:
        flat = block.flatten()
        bad = flat[wrong.take(flat)]
        index = tuple(map(int, numpy.unravel_index(int(bad[0] if len(bad) else flat[0]), got.shape)))
        shown, wanted = (_number(values[index].item()) for values in (got, expected))
        title = f"{mismatch.name}{list(index)}: got {shown}, expected {wanted}"
        title += f" ({len(bad)} of {len(flat)} in this block differ)" if len(flat) > 1 else ""
        style = "wrong" if len(bad) else "undecided" if (bound.take(flat) == math.inf).all() else "right"
        return _cell(style, (f"{shown}\nnot {wanted}" if len(bad) else shown) if labelled else "", title)

    rows = [[cell(block) for block in band.split(wide, dim=1)] for band in places.split(tall)] if got.numel() else []
    return {
        "title": f"{mismatch.name}: {mismatch.got.describe()}, {int(wrong.sum()):,} of {got.numel():,} differ",
        "rows": rows,
        "labelled": labelled,
        "note": f"Each cell is a block of {tall} by {wide} elements." if tall * wide > 1 else "",
    }


def _number(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float | complex) else str(value)
