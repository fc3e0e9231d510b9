"""Stores keys into the slots of a cache; a negative slot marks a padding token. `broken` does not skip padding, so
it overwrites a slot that belongs to another sequence."""

import torch


def _broken(cache, keys, slots):
    for key, slot in zip(keys.clone(), slots.tolist()):
        cache[slot] = key


def _fixed(cache, keys, slots):
    for key, slot in zip(keys.clone(), slots.tolist()):
        if slot >= 0:
            cache[slot] = key


_library = torch.library.Library("h_memory_cache_padding_slot", "DEF")
for _name, _kernel in (("broken", _broken), ("fixed", _fixed)):
    _library.define(_name + "(Tensor(a!) cache, Tensor keys, Tensor slots) -> ()")
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"h_memory_cache_padding_slot::{_name}", lambda cache, keys, slots: None, lib=_library)
broken = torch.ops.h_memory_cache_padding_slot.broken.default
fixed = torch.ops.h_memory_cache_padding_slot.fixed.default


def reference(cache, keys, slots):
    if not (cache.dim() == keys.dim() == 2 and cache.shape[1] == keys.shape[1] and cache.dtype == keys.dtype):
        raise ValueError("expected like rows")
    if not (slots.dtype in (torch.int32, torch.int64) and slots.shape == keys.shape[:1]):
        raise ValueError("expected an integer slot for each key")
    if not (all(n < 2 or step for n, step in zip(cache.shape, cache.stride()))):
        raise ValueError("expected a cache that is not expanded")
    live = slots[slots >= 0].long()
    if not ((live < len(cache)).all() and len(live.unique()) == len(live)):
        raise ValueError("expected distinct slots inside the cache")
    cache[live] = keys[slots >= 0]


def example():
    return torch.randn(16, 8), torch.randn(4, 8), torch.tensor([3, 0, 9, 12])


def prove(op):
    cache = torch.zeros(3, 1)
    op(cache, torch.ones(2, 1), torch.tensor([0, -1]))
    torch.testing.assert_close(cache, torch.tensor([[1.0], [0.0], [0.0]]))
