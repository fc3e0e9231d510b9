"""Split-KV decode attention over a token pool. A short sequence leaves some of the 8 splits empty; `broken`
merges their 0/0 partial results too. The report gives the trigger (short prompts); the mechanism is inferred."""

import torch
from torch import Tensor

SOURCE = "sgl-project/sglang#2479"
SPLITS = 8


def _kernel(q, k_buffer, v_buffer, o, req_to_token, b_seq_len, sm_scale, bug):
    assert q.dtype == k_buffer.dtype == v_buffer.dtype and o.shape == q.shape
    group = q.shape[1] // k_buffer.shape[1]
    for b in range(len(q)):
        n = int(b_seq_len[b])
        step = -(-n // SPLITS)
        parts, lses = [], []
        for i in range(SPLITS):
            slots = req_to_token[b, min(i * step, n) : min((i + 1) * step, n)].long()
            if len(slots) == 0:
                if bug:
                    parts.append(torch.zeros(q.shape[1:]) / 0), lses.append(torch.full(q.shape[1:2], -torch.inf))
                continue
            k, v = (t[slots].float().repeat_interleave(group, 1) for t in (k_buffer, v_buffer))
            s = torch.einsum("hd,nhd->hn", q[b].float(), k) * sm_scale
            top = s.amax(1, keepdim=True)
            p = (s - top).exp()
            parts.append(torch.einsum("hn,nhd->hd", p.to(q.dtype).float(), v) / p.sum(1, keepdim=True))
            lses.append(top[:, 0] + p.sum(1).log())
        o[b] = (torch.stack(lses).softmax(0)[..., None] * torch.stack(parts)).sum(0) if parts else 0


@torch.library.custom_op("r_size_decode_short_prompt::broken", mutates_args=("o",))
def broken(
    q: Tensor, k_buffer: Tensor, v_buffer: Tensor, o: Tensor, req_to_token: Tensor, b_seq_len: Tensor, sm_scale: float
) -> None:
    return _kernel(q, k_buffer, v_buffer, o, req_to_token, b_seq_len, sm_scale, bug=True)


@torch.library.custom_op("r_size_decode_short_prompt::fixed", mutates_args=("o",))
def fixed(
    q: Tensor, k_buffer: Tensor, v_buffer: Tensor, o: Tensor, req_to_token: Tensor, b_seq_len: Tensor, sm_scale: float
) -> None:
    return _kernel(q, k_buffer, v_buffer, o, req_to_token, b_seq_len, sm_scale, bug=False)


def reference(q, k_buffer, v_buffer, o, req_to_token, b_seq_len, sm_scale):
    group = q.shape[1] // k_buffer.shape[1]
    for b in range(len(q)):
        slots = req_to_token[b, : b_seq_len[b]].long()
        k, v = (t[slots].float().repeat_interleave(group, 1) for t in (k_buffer, v_buffer))
        p = (torch.einsum("hd,nhd->hn", q[b].float(), k) * sm_scale).softmax(-1)
        o[b] = torch.einsum("hn,nhd->hd", p, v)


def example():
    q = torch.randn(2, 8, 64).bfloat16()
    k, v = torch.randn(256, 2, 64).bfloat16(), torch.randn(256, 2, 64).bfloat16()
    return q, k, v, torch.zeros_like(q), torch.randperm(256).int().view(2, 128), torch.tensor([128, 100]).int(), 0.125


def prove(op):
    q, k, v, o, table, _, scale = example()
    lens, want = torch.tensor([5, 100]).int(), o.clone()
    op(q, k, v, o, table, lens, scale), reference(q, k, v, want, table, lens, scale)
    torch.testing.assert_close(o, want, atol=2e-2, rtol=2e-2)
