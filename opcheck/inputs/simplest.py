"""From a few choices to an input that is valid for its parameter."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from opcheck.case import CONTIGUOUS, Call, Dense, Input, Layout, Sparse
from opcheck.case.call import Sizes
from opcheck.case.sparse import Entry
from opcheck.compat import op_name
from opcheck.domain import OneOf, SparseTensor, Tensor
from opcheck.errors import UsageError
from opcheck.inputs.sizes import simplest_sizes
from opcheck.model.spec import Spec

SPREADS = ("scattered", "empty", "single", "full", "gaps", "long_row", "diagonal")
ORDERS = ("coalesced", "unflagged", "shuffled", "duplicates")
MAX_ENTRIES = 2048


@dataclass(frozen=True)
class Structure:
    """What a sparse tensor has beyond a dense one. None means the parameter's first choice."""

    format: str | None = None
    spread: str = "scattered"
    order: str = "coalesced"
    blocksize: tuple[int, int] | None = None
    index_dtype: torch.dtype | None = None
    index_layout: Layout = CONTIGUOUS


def tensor_input(
    param: Tensor,
    sizes: Sizes,
    dtype: torch.dtype,
    kind: str = "normal",
    seed: int = 0,
    layout: Layout | None = None,
    broadcast: Sequence[int] = (),
    structure: Structure | None = None,
) -> Dense | Sparse:
    """`layout` is by default the parameter's simplest."""
    shape, fill = param.shape(sizes, broadcast), param.fill(sizes, kind, seed)
    layout = simplest_layout(param, len(shape)) if layout is None else layout
    if isinstance(param, SparseTensor):
        tensor = _sparse_pattern(param, shape, structure or Structure(), random.Random(seed))
        shape = tensor.values_shape(len(tensor.entries))
        return replace(tensor, values=Dense(shape, dtype, fill, layout.fitted(len(shape))))
    dense = Dense(shape, dtype, fill)
    if callable(param.pattern):
        dense = dense.with_values(_patterned(param.pattern, dense.tensor().clone(), sizes, seed))
    if param.pattern and -1 in layout.expanded:
        layout = replace(layout, expanded=())
    return replace(dense, layout=layout.fitted(len(shape)))


def _patterned(pattern: Callable[..., torch.Tensor], values: torch.Tensor, sizes: Sizes, seed: int) -> torch.Tensor:
    name = f"the pattern {op_name(pattern)}(values, sizes, generator)"
    try:
        changed = pattern(values, sizes, torch.Generator().manual_seed(seed))
    except Exception as error:
        raise UsageError(f"{name} raises at sizes {dict(sizes)}: {type(error).__name__}: {error}") from error
    if not isinstance(changed, torch.Tensor):
        raise UsageError(f"{name} must return a tensor, not {changed!r}")
    return changed


def simplest_layout(param: Tensor, rank: int) -> Layout:
    if param.order:
        return Layout(order=tuple(param.order)).fitted(rank)
    return Layout.named(param.usable_layouts[0], rank)


def simplest_call(
    spec: Spec, sizes: Sizes | None = None, dtype: torch.dtype | None = None, kind: str = "normal", seed: int = 0
) -> Call:
    """The call with the first of every choice, apart from those given."""
    sizes = simplest_sizes(spec) if sizes is None else sizes
    inputs: dict[str, Input] = {}
    for index, (name, param) in enumerate(spec.params.items()):
        if isinstance(param, Tensor):
            own = param.dtype[0] if param.dtype else dtype or spec.dtypes[0]
            # Tensors get different values, but the same variant of their kind, which goes by seed % 12.
            inputs[name] = None if param.absent else tensor_input(param, sizes, own, kind, seed + 12 * index)
        else:
            inputs[name] = param.choices[0] if isinstance(param, OneOf) else param.value(sizes)
    return Call(sizes, inputs)


def _sparse_pattern(param: SparseTensor, shape: tuple[int, ...], structure: Structure, rng: random.Random) -> Sparse:
    name = structure.format or param.formats[0]
    index_dtype = torch.int64 if name == "coo" else structure.index_dtype or param.index_dtypes[0]
    index_layout = structure.index_layout if name == "coo" else Layout(offset=structure.index_layout.offset)
    order = structure.order if name == "coo" and not param.coalesced else "coalesced"
    no_values = Dense((0,), torch.float32)
    tensor = Sparse(name, shape, (), no_values, param.dense_dims, (), order == "coalesced", index_dtype, index_layout)
    if name.startswith("b"):
        blocked = (replace(tensor, blocksize=size) for size in (structure.blocksize, *param.blocksizes, (1, 1)) if size)
        tensor = next(candidate for candidate in blocked if candidate.divisible)
    matrix = tensor.grid[len(tensor.batch) :]
    limit = max(MAX_ENTRIES // max(math.prod(tensor.batch), 1), 1)
    matrices = {
        at: _spread(matrix, structure.spread, limit, rng) for at in itertools.product(*map(range, tensor.batch))
    }
    count = min(map(len, matrices.values()), default=0)
    entries = sorted((at + entry for at, own in matrices.items() for entry in own[:count]), key=tensor.stored_order)
    if order == "duplicates" and entries:
        entries += rng.choices(entries, k=1 + len(entries) // 2)
    if order == "shuffled" or (order == "duplicates" and rng.random() < 0.5):
        rng.shuffle(entries)
    elif order == "duplicates":
        entries.sort()
    return replace(tensor, entries=tuple(entries))


def _spread(grid: tuple[int, ...], spread: str, limit: int, rng: random.Random) -> list[Entry]:
    """Distinct coordinates, in random order."""
    ranges: list[Sequence[int]] = [range(size) for size in grid]
    if not math.prod(grid) or spread == "empty":
        return []
    if spread == "diagonal" and grid:
        return [(index,) * len(grid) for index in range(min(*grid, limit))]
    if spread == "gaps":  # empty rows and matrices, the first and last among them
        ranges[:-1] = [rng.sample(line, (len(line) + 1) // 2) for line in ranges[:-1]]
    if spread == "long_row":
        ranges[:-1] = [[rng.choice(line)] for line in ranges[:-1]]
    places = math.prod(map(len, ranges))
    count = {"single": 1, "full": places, "long_row": places}.get(spread, math.ceil(places * 0.4))

    def unravel(place: int) -> Entry:
        entry = []
        for line in ranges:
            place, index = divmod(place, len(line))
            entry.append(line[index])
        return tuple(entry)

    return [unravel(place) for place in rng.sample(range(places), min(count, limit))]
