"""Whether batch dimensions may come before the example's, and whether its first may be left out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opcheck.case import Call, Dense
from opcheck.case.values import MATRIX_PATTERNS
from opcheck.domain import Formula, Size, Tensor, batch
from opcheck.infer.draft import Draft

MOST_DIMENSIONS = 5


def infer_ranks(draft: Draft) -> None:
    tensors = {name: param for name, param in draft.free_tensors.items() if param.dims}
    if not tensors or draft.computed:
        return
    _add_batch_dimensions(draft, tensors)
    _make_the_first_optional(draft, tensors)


def _add_batch_dimensions(draft: Draft, tensors: dict[str, Tensor]) -> None:
    """For a true batch of all tensors that share the first size, the reference decides. Else the op must agree."""
    first, rank = next(iter(tensors)), max(len(param.dims) for param in tensors.values())
    leading = tuple(name for name, param in tensors.items() if param.dims[0] == tensors[first].dims[0])
    alike = tuple(name for name in leading if len(tensors[name].dims) == len(tensors[first].dims))
    widest = tuple(name for name, param in tensors.items() if len(param.dims) == rank)
    for names in dict.fromkeys(group for group in (leading, alike, widest, (*tensors,), (first,)) if first in group):
        counts = (count for count in (2, 1) if count + rank <= MOST_DIMENSIONS)
        if any(_try_batch(draft, names, batch(count), is_evident=names == leading) for count in counts):
            return


def _grows_with_it(draft: Draft, call: Call) -> bool:
    """A reference whose results do not grow, and are no loss, may take more dimensions only by chance."""
    usual = draft.prober.ask(draft.call()).shapes
    return draft.prober.ask(call).shapes != usual or not any(usual)


def _try_batch(draft: Draft, names: Sequence[str], dims: tuple[Size, ...], is_evident: bool) -> bool:
    tensors = {name: draft.tensors[name].but(*dims, *draft.tensors[name].dims) for name in names}
    # Sizes unlike any in the call, so that nothing lines up by chance.
    taken = {size for tensor in draft.call().tensors.values() for size in tensor.shape}
    unusual = [value for value in (3, 5, 7, 11, 13, 17, 19) if value not in taken] or [23, 29]
    for count in range(len(dims), 0, -1):
        sizes = {size.name: unusual[i % len(unusual)] if i < count else None for i, size in enumerate(dims)}
        call = draft.call(sizes, tensors)
        if not draft.prober.accepts(call) or _ignores_the_last(draft, call, names):
            return False
        is_a_batch = _has_entries_alike(draft, sizes, tensors, count)
        if not (is_a_batch or draft.prober.has_reference):
            return False
        if not ((is_evident and is_a_batch and _grows_with_it(draft, call)) or draft.prober.is_right(call)):
            return False
    empty = draft.call({size.name: None if index else 0 for index, size in enumerate(dims)}, tensors)
    least = 0 if draft.prober.allows(empty) else 1
    dims = tuple(replace(size, min=least) for size in dims)
    draft.tensors |= {name: draft.tensors[name].but(*dims, *draft.tensors[name].dims) for name in names}
    draft.sizes |= {size.name: size for size in dims}
    return True


def _ignores_the_last(draft: Draft, call: Call, names: Sequence[str]) -> bool:
    """A reference that pairs rows with `zip` takes any batch, and uses only its start."""
    tensors = [(name, call.tensors[name]) for name in names]
    shorter = {name: Dense.of(tensor.tensor()[:-1]) for name, tensor in tensors if isinstance(tensor, Dense)}
    return bool(shorter) and draft.prober.ask(call, call.with_inputs(shorter)).same == (True,)


def _has_entries_alike(draft: Draft, sizes: dict[str, int | None], tensors: dict[str, Tensor], count: int) -> bool:
    """An op that counts its axes from the front takes such a call for another, which need not be meant."""
    ones = {name: size.nearest(2) for name, size in draft.sizes.items() if size.plain == 1}  # which would hide it
    call = draft.call(ones | sizes, tensors)
    dense = {name: tensor for name in tensors if isinstance(tensor := call.tensors[name], Dense)}
    first = call.with_inputs({name: Dense.of(tensor.tensor()[(0,) * count]) for name, tensor in dense.items()})
    return draft.prober.begins_alike(call, first)


def _make_the_first_optional(draft: Draft, tensors: dict[str, Tensor]) -> None:
    """With fewer dimensions a formula often means something else, so the op has to agree with it."""
    lead = next(iter(tensors.values())).dims[0]
    if len(lead.sizes) != 1 or lead != Formula.of(size := lead.sizes[0]):
        return
    for param in tensors.values():
        uses = [index for index, formula in enumerate(param.formulas) if size in formula.sizes]
        if any(uses) or (uses and type(param) is not Tensor and len(param.dims) < 3):
            return
        if uses and param.pattern and len(param.dims) <= (2 if param.pattern in MATRIX_PATTERNS else 1):
            return
    if any(isinstance(scalar, Formula) and size in scalar.sizes for scalar in draft.scalars.values()):
        return
    if draft.prober.is_right(draft.call({size.name: None})):
        draft.replace_size(replace(size, optional=True))
