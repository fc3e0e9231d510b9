"""Other inputs for a whole model. They reach each module with all that goes with them, such as masks and positions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opcheck.suites.model.call import mapped, state_of, tensors_of

LONG_SEQUENCE = 300  # past 256, where bfloat16 stops counting, and no multiple of a tile


def padding_of(arguments: dict[str, Any]) -> torch.Tensor | None:
    """The rows that are no padding, if there is any. What a model computes for padding is a matter of convention."""
    for path, mask in tensors_of(arguments).items():
        if path.endswith("attention_mask") and mask.dim() == 2 and not mask.is_floating_point() and not mask.all():
            return mask.bool()
    return None


def other_steps(arguments: dict[str, Any]) -> Iterator[tuple[dict[str, Any], float]]:
    """Each with its size, as a multiple of the example's. The reference says whether the model takes it."""
    first = next(iter(tensors_of(arguments).values()), None)
    if first is None or not first.dim() or state_of(arguments):  # a cache has sizes of its own
        return
    batch, *rest = first.shape
    # Tokens have a length after their batch, and so do the embeddings of a sequence. An image has its channels.
    length = rest[0] if first.dim() == (3 if first.is_floating_point() else 2) else None
    wanted = [(1 if batch > 1 else 3, length)]
    if length:
        wanted += (
            [(batch, max(length - 5, 1) | 1), (1, LONG_SEQUENCE)] if length < LONG_SEQUENCE else [(1, length - 5 | 1)]
        )
    for rows, columns in wanted:

        def resized(_: str, tensor: torch.Tensor, rows: int = rows, columns: int | None = columns) -> torch.Tensor:
            for dim, (old, new) in enumerate(((batch, rows), (length, columns))):
                if new and tensor.dim() > dim and tensor.shape[dim] == old:
                    tensor = tensor.detach().index_select(dim, torch.arange(new, device=tensor.device) % old)
            return tensor

        yield mapped(resized, arguments), rows / batch * (columns or 1) / (length or 1)
