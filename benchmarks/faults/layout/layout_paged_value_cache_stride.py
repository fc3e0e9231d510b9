"""Gather of a paged KV cache into dense, zero-padded K and V. `broken` uses the key cache's page stride for the value
cache too. Trigger: caches whose page strides differ, as when one of them is a view of a larger interleaved pool."""

import torch
from torch import Tensor


def _kernel(k_cache, v_cache, block_table, seq_lens, bug):
    assert k_cache.dim() == 4 and k_cache.shape == v_cache.shape and k_cache.dtype == v_cache.dtype and k_cache.numel()
    assert k_cache[0].is_contiguous() and v_cache[0].is_contiguous(), "a page is dense"
    assert (
        block_table.dim() == 2
        and seq_lens.shape == block_table.shape[:1]
        and block_table.dtype == seq_lens.dtype == torch.int32
    )
    pages, P, H, D = k_cache.shape
    outs = [k_cache.new_zeros(len(seq_lens), block_table.shape[1] * P, H, D) for _ in range(2)]
    for cache, out in zip((k_cache, v_cache), outs):
        memory = cache.as_strided(
            (cache.untyped_storage().nbytes() // cache.element_size() - cache.storage_offset(),), (1,)
        )
        stride = k_cache.stride(0) if bug else cache.stride(0)
        for b, length in enumerate(seq_lens.tolist()):
            assert 0 <= length <= out.shape[1]
            for t in range(0, length, P):
                page, n = int(block_table[b, t // P]), min(P, length - t)
                assert 0 <= page < pages
                out[b, t : t + n] = memory[(page * stride + torch.arange(n * H * D)) % len(memory)].view(n, H, D)
    return outs[0], outs[1]


@torch.library.custom_op("b_layout_paged_value_cache_stride::broken", mutates_args=())
def broken(k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(k_cache, v_cache, block_table, seq_lens, bug=True)


@torch.library.custom_op("b_layout_paged_value_cache_stride::fixed", mutates_args=())
def fixed(k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(k_cache, v_cache, block_table, seq_lens, bug=False)


@broken.register_fake
@fixed.register_fake
def _(k_cache, v_cache, block_table, seq_lens):
    return tuple(
        c.new_empty(seq_lens.shape[0], block_table.shape[1] * c.shape[1], *c.shape[2:]) for c in (k_cache, v_cache)
    )


def reference(k_cache, v_cache, block_table, seq_lens):
    P = k_cache.shape[1]
    k, v = (c.new_zeros(len(seq_lens), block_table.shape[1] * P, *c.shape[2:]) for c in (k_cache, v_cache))
    for b, n in enumerate(seq_lens.tolist()):
        pos = torch.arange(n)
        k[b, :n], v[b, :n] = (c[block_table[b, pos // P].long(), pos % P] for c in (k_cache, v_cache))
    return k, v


def example():
    return (
        torch.randn(24, 16, 2, 64).half(),
        torch.randn(24, 16, 2, 64).half(),
        torch.randperm(24)[:15].view(3, 5).int(),
        torch.tensor([80, 37, 52], dtype=torch.int32),
    )


def prove(op):
    k, v, *rest = example()
    v = torch.stack([-v, v], 1)[:, 1]
    torch.testing.assert_close(op(k, v, *rest), reference(k, v, *rest))
