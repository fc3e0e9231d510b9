"""Guards around the tensors that the op allocates, for `memory`. An allocator's slack would hide a short overrun."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opcheck.compat import CustomOpWatcher, call_kernel, is_custom
from opcheck.compat.triton import before_interpreted_accesses
from opcheck.support.interpreter import is_interpreted
from opcheck.support.tensors import is_plain, tensors_in

GUARD_BYTES = 4096  # on each side; a multiple of any alignment that a kernel may count on
GUARD_VALUE = 0xA5  # no likely result consists of this byte
# What code calls to get a tensor that a kernel then writes to.
ALLOCATING = """empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like
    new_ones full full_like new_full clone"""


class Guarded(NamedTuple):
    buffer: torch.Tensor  # of bytes, with a guard at each end
    name: str

    def complaint(self, verb: str, is_before: bool) -> str:
        return f"{verb} {'before the start' if is_before else 'past the end'} of {self.name}"


class GuardedAllocations(CustomOpWatcher):
    """Moves each new tensor to the middle of a larger buffer, also inside custom ops and their C++."""

    def __init__(self) -> None:
        super().__init__(lambda op, args, kwargs: op(*args, **kwargs))
        self.buffers: list[Guarded] = []
        self.complaints: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs)).values()
        if is_custom(func) and tensors and all(map(is_plain, tensors)):
            device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
            with self:
                return call_kernel(func, device, args, kwargs)
        output = super().__torch_dispatch__(func, types, args, kwargs)
        allocates = func.__name__.partition(".")[0] in ALLOCATING.split() and not kwargs.keys() & {"out"}
        if allocates and isinstance(output, torch.Tensor) and not kwargs.get("pin_memory"):
            kind = f"{str(output.dtype).removeprefix('torch.')}{list(output.shape)}"
            return self.guarded(output, f"a tensor that it allocated, {kind}")
        return output

    def guarded(self, tensor: Any, name: str) -> Any:
        if type(tensor) is not torch.Tensor or not is_plain(tensor) or not tensor.numel() or tensor.is_meta:
            return tensor
        size = tensor.untyped_storage().nbytes()
        buffer = torch.full((size + 2 * GUARD_BYTES,), GUARD_VALUE, dtype=torch.uint8, device=tensor.device)
        buffer[GUARD_BYTES:-GUARD_BYTES] = buffer.new_empty(0).set_(tensor.untyped_storage())
        self.buffers.append(Guarded(buffer, name))
        # A storage of the usual size, so that the op cannot tell.
        storage = buffer.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def note_overruns(self) -> None:
        touched = [
            torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]]) != GUARD_VALUE for buffer, _ in self.buffers
        ]
        for changed, each in zip(touched, self.buffers):
            if changed.any():
                self.complaints.append(each.complaint("writes", bool(changed[:GUARD_BYTES].any())))

    def note_accesses(self, addresses: Any, writes: bool) -> None:
        """Also one that changes no value. On a GPU it is an illegal access wherever the allocation ends there."""
        for each in self.buffers if len(addresses) and not self.complaints else ():
            first = each.buffer.data_ptr()
            for start in (first, first + len(each.buffer) - GUARD_BYTES):
                if ((start <= addresses) & (addresses < start + GUARD_BYTES)).any():
                    self.complaints.append(each.complaint("writes" if writes else "reads", start == first))


@contextlib.contextmanager
def buffers_watched(inputs: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """The inputs for the block, and a list that gets a complaint if it writes outside a tensor that it allocated.

    Triton's interpreter shows every address, so there reads count too, and so do the inputs.
    """
    allocations = GuardedAllocations()
    with contextlib.ExitStack() as watchers:
        if is_interpreted() and "triton" in sys.modules:
            inputs = {name: allocations.guarded(value, name) for name, value in inputs.items()}
            watchers.enter_context(before_interpreted_accesses(allocations.note_accesses))
        watchers.enter_context(allocations.watching())
        yield inputs, allocations.complaints
    allocations.note_overruns()
