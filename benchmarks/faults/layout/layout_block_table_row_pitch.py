"""Gathers each sequence's pages from a paged cache. `broken` follows the cache's strides, but takes the block table's
width for its row pitch, so a table cut from a wider one gives later sequences the wrong pages."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _check(cache, table):
    _require(cache.dim() == 3 and table.dim() == 2, "expected (pages, slots, width) and (sequences, pages)")
    _require(table.dtype in (torch.int32, torch.int64), "expected an integer table")
    _require(len(cache) > 0 and ((table >= 0) & (table < len(cache))).all(), "page out of range")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_layout_block_table_row_pitch::{name}", mutates_args=())
    def gather_pages(cache: Tensor, table: Tensor) -> Tensor:
        _check(cache, table)
        if table.stride(1) != 1 or table.stride(0) < table.shape[1]:
            table = table.contiguous()
        pitch = table.shape[1] if faulty else table.stride(0)
        pages = table.as_strided(table.shape, (pitch, 1)).long().clamp(0, len(cache) - 1)
        return cache[pages].flatten(1, 2).contiguous()

    @gather_pages.register_fake
    def _(cache, table):
        return cache.new_empty(table.shape[0], table.shape[1] * cache.shape[1], cache.shape[2])

    return gather_pages


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(cache, table):
    _check(cache, table)
    return cache.index_select(0, table.flatten()).reshape(len(table), table.shape[1] * cache.shape[1], cache.shape[2])


def example():
    return torch.randn(12, 4, 8), torch.randperm(12)[:6].view(2, 3).int()


def prove(op):
    args = torch.randn(8, 2, 2), torch.arange(8, dtype=torch.int32).view(2, 4)[:, :2]
    torch.testing.assert_close(op(*args), reference(*args))
