"""Guards around the tensors that the op allocates, for `memory`. An allocator's slack would hide a short overrun."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from opcheck.compat import CustomOpWatcher, call_kernel, is_custom
from opcheck.support.tensors import is_plain, tensors_in

GUARD_BYTES = 4096  # on each side; a multiple of any alignment that a kernel may count on
GUARD_VALUE = 0xA5  # no likely result consists of this byte
# What code calls to get a tensor that a kernel then writes to.
ALLOCATING = """empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like
    new_ones full full_like new_full clone"""


class GuardedAllocations(CustomOpWatcher):
    """Moves each new tensor to the middle of a larger buffer, also inside custom ops and their C++."""

    def __init__(self) -> None:
        super().__init__(lambda op, args, kwargs: op(*args, **kwargs))
        self.buffers: list[tuple[torch.Tensor, torch.Size, torch.dtype]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs)).values()
        if is_custom(func) and tensors and all(map(is_plain, tensors)):
            device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
            with self:
                return call_kernel(func, device, args, kwargs)
        output = super().__torch_dispatch__(func, types, args, kwargs)
        allocates = func.__name__.partition(".")[0] in ALLOCATING.split() and not kwargs.keys() & {"out"}
        if allocates and type(output) is torch.Tensor and is_plain(output) and not kwargs.get("pin_memory"):
            return self._guarded(output) if output.numel() and not output.is_meta else output
        return output

    def _guarded(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.untyped_storage().nbytes()
        buffer = torch.full((size + 2 * GUARD_BYTES,), GUARD_VALUE, dtype=torch.uint8, device=tensor.device)
        buffer[GUARD_BYTES:-GUARD_BYTES] = buffer.new_empty(0).set_(tensor.untyped_storage())
        self.buffers.append((buffer, tensor.shape, tensor.dtype))
        # A storage of the usual size, so that the op cannot tell.
        storage = buffer.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())

    def first_overrun(self) -> str | None:
        touched = [
            torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]]) != GUARD_VALUE for buffer, *_ in self.buffers
        ]
        for changed, (_, shape, dtype) in zip(touched, self.buffers):
            if changed.any():
                side = "before the start" if changed[:GUARD_BYTES].any() else "past the end"
                return f"writes {side} of a tensor that it allocated, {str(dtype).removeprefix('torch.')}{list(shape)}"
        return None


@contextlib.contextmanager
def own_buffers_watched() -> Iterator[list[str]]:
    """The list gets a complaint if the block writes outside a tensor that it allocated."""
    guarded, complaints = GuardedAllocations(), list[str]()
    with guarded.watching():
        yield complaints
    complaints += filter(None, [guarded.first_overrun()])
