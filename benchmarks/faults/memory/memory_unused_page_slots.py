"""One query for each sequence attends to a paged cache, by online softmax. `broken` gives the unused slots of the last
page a weight of zero but still loads their values, so NaN or infinity left in such a slot reaches the output."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, load):
    @torch.library.custom_op(f"memory_unused_page_slots::{name}", mutates_args=())
    def decode(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        out, size = q.new_empty(q.shape), keys.shape[1]
        acc = torch.promote_types(q.dtype, torch.float32)
        for i, (row, length) in enumerate(zip(table.tolist(), lengths.tolist())):
            peak, mass, total = torch.tensor(-torch.inf, dtype=acc), 0.0, 0.0
            for start, page in zip(range(0, length, size), row):
                live = torch.arange(start, start + size) < length
                score = (keys[page].to(acc) @ q[i].to(acc) * q.shape[1] ** -0.5).masked_fill(~live, -torch.inf)
                top = torch.maximum(peak, score.max())
                fade, weight = (peak - top).exp(), (score - top).exp()
                total = total * fade + weight @ load(values[page].to(acc), live[:, None])
                peak, mass = top, mass * fade + weight.sum()
            out[i] = total / mass
        return out

    decode.register_fake(lambda q, keys, values, table, lengths: q.new_empty(q.shape))
    return decode


broken = _make("broken", lambda page, live: page)
fixed = _make("fixed", lambda page, live: page.where(live, 0.0))


def reference(q, keys, values, table, lengths):
    if q.dim() != 2 or keys.dim() != 3 or keys.shape != values.shape or keys.shape[2] != q.shape[1] or not q.numel():
        raise ValueError("expected q (batch, width) and two caches (pages, page, width)")
    if table.dim() != 2 or len(table) != len(q) or lengths.shape != q.shape[:1]:
        raise ValueError("expected table (batch, slots) and lengths (batch,)")
    if not {table.dtype, lengths.dtype} <= {torch.int32, torch.int64} or ((table < 0) | (table >= len(keys))).any():
        raise ValueError("expected integer lengths and a table of existing pages")
    if ((lengths < 1) | (lengths > table.shape[1] * keys.shape[1])).any():
        raise ValueError("length out of range")
    if not q.is_floating_point() or not q.dtype == keys.dtype == values.dtype:
        raise ValueError("expected float tensors of one dtype")
    rows = []
    for query, pages, length in zip(q.double(), table, lengths.tolist()):
        k, v = (cache.double()[pages].flatten(0, 1)[:length] for cache in (keys, values))
        if not all((t.abs() <= 30).all() for t in (query, k, v)):
            raise ValueError("entries in use must have magnitudes of at most 30")
        rows.append((k @ query / len(query) ** 0.5).softmax(0) @ v)
    return torch.stack(rows).to(q.dtype)


def example():
    table, lengths = torch.randperm(7)[:6].view(2, 3).int(), torch.tensor([6, 11], dtype=torch.int32)
    return torch.randn(2, 8), torch.randn(7, 4, 8), torch.randn(7, 4, 8), table, lengths


def prove(op):
    values = torch.ones(1, 4, 2)
    values[0, 3] = torch.nan
    args = torch.ones(1, 2), torch.ones(1, 4, 2), values, torch.tensor([[0]]), torch.tensor([3])
    torch.testing.assert_close(op(*args), reference(*args))
