"""Decode attention over a token pool addressed by kv_indptr and kv_indices. `broken` multiplies the int32 index by
the pool's stride in 32 bits, so a slot more than 2^31 elements into the pool is read from the wrong address."""

import torch
from torch import Tensor

SOURCE = "sgl-project/sglang#9344"


def _load(pool, slots, bug):
    offset = (
        (slots.long() * pool.stride(0)).int().long()
        if bug and slots.dtype == torch.int32
        else slots.long() * pool.stride(0)
    )
    if bug and (offset != slots.long() * pool.stride(0)).any():
        if (offset < 0).any():
            raise RuntimeError("an illegal memory access was encountered")
        slots = offset // pool.stride(0)
    return pool[slots.long()].float()


def _kernel(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale, bug):
    assert q.dtype == k_buffer.dtype == v_buffer.dtype and o.shape == q.shape and len(kv_indptr) == len(q) + 1
    group = q.shape[1] // k_buffer.shape[1]
    for b in range(len(q)):
        top, total, acc = torch.full((q.shape[1], 1), -torch.inf), 0, 0
        tiles = kv_indices[kv_indptr[b] : kv_indptr[b + 1]]
        for slots in tiles.split(64) if len(tiles) else ():
            k, v = (_load(t, slots, bug).repeat_interleave(group, 1) for t in (k_buffer, v_buffer))
            s = torch.einsum("hd,nhd->hn", q[b].float(), k) * sm_scale
            new = torch.maximum(top, s.amax(1, keepdim=True))
            p, keep, top = (s - new).exp(), (top - new).exp(), new
            acc = acc * keep + torch.einsum("hn,nhd->hd", p.to(q.dtype).float(), v)
            total = total * keep + p.sum(1, keepdim=True)
        o[b] = acc / total if len(tiles) else 0


@torch.library.custom_op("r_offset_kv_indices_int32::broken", mutates_args=("o",))
def broken(
    q: Tensor, k_buffer: Tensor, v_buffer: Tensor, o: Tensor, kv_indptr: Tensor, kv_indices: Tensor, sm_scale: float
) -> None:
    return _kernel(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale, bug=True)


@torch.library.custom_op("r_offset_kv_indices_int32::fixed", mutates_args=("o",))
def fixed(
    q: Tensor, k_buffer: Tensor, v_buffer: Tensor, o: Tensor, kv_indptr: Tensor, kv_indices: Tensor, sm_scale: float
) -> None:
    return _kernel(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale, bug=False)


def reference(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale):
    group = q.shape[1] // k_buffer.shape[1]
    for b in range(len(q)):
        slots = kv_indices[kv_indptr[b] : kv_indptr[b + 1]].long()
        k, v = (t[slots].float().repeat_interleave(group, 1) for t in (k_buffer, v_buffer))
        p = (torch.einsum("hd,nhd->hn", q[b].float(), k) * sm_scale).softmax(-1)
        o[b] = torch.einsum("hn,nhd->hd", p, v)


def example():
    q = torch.randn(2, 8, 64).bfloat16()
    k, v = torch.randn(256, 2, 64).bfloat16(), torch.randn(256, 2, 64).bfloat16()
    return q, k, v, torch.zeros_like(q), torch.tensor([0, 128, 200]).int(), torch.randperm(256)[:200].int(), 0.125


def prove(op):
    q, k, _, o, indptr, indices, scale = example()
    pool = torch.empty(2**24 + 256, 2, 64, dtype=torch.bfloat16)  # untouched, so not resident
    pool[2**24 :] = k
    want, indices = o.clone(), indices + 2**24
    op(q, pool, pool, o, indptr, indices, scale), reference(q, pool, pool, want, indptr, indices, scale)
    torch.testing.assert_close(o, want, atol=2e-2, rtol=2e-2)
