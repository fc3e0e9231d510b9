"""Split-KV decode attention. `broken` shares its splits out according to the key blocks of the whole batch, so where a
request is cut, and with that its last bits, depends on how many and how long the other requests are."""

import torch

KIND = "invariance"
SOURCE = "sgl-project/sgl-flash-attn#43"
COMPILE = False
INVARIANT = {"q": 0, "k": 0, "v": 0, "seqlens": 0}
BLOCK, SMS, MAX_SPLITS = 64, 132, 8


def _make(bug):
    def decode_attention(q, k, v, seqlens):
        (B, H, D), S = q.shape, k.shape[2]
        assert k.shape == v.shape == (B, H, S, D) and seqlens.shape == (B,) and q.dtype == k.dtype == v.dtype
        lengths = seqlens.tolist()
        assert all(1 <= n <= S for n in lengths)
        blocks = [-(-n // BLOCK) for n in lengths]
        per_sm = max(1, -(-sum(blocks) * H // SMS))
        out = q.new_empty(B, H, D)
        for b, n in enumerate(lengths):
            splits = min(-(-blocks[b] // per_sm), MAX_SPLITS) if bug else MAX_SPLITS
            span = -(-blocks[b] // splits) * BLOCK
            partial, lse = [], []
            for lo in range(0, n, span):
                keys, values = (t[b, :, lo : min(lo + span, n)].float().contiguous() for t in (k, v))
                s = (keys * (q[b].float().contiguous() * D**-0.5)[:, None]).sum(-1)
                top = s.amax(-1, keepdim=True)
                p = (s - top).exp()
                total = p.sum(-1, keepdim=True)
                partial.append((p.to(q.dtype).float()[..., None] * values).sum(1) / total)  # P enters the MMA in half
                lse.append(top.double() + total.double().log())
            out[b] = (torch.stack(lse).softmax(0).float() * torch.stack(partial)).sum(0)
        return out

    return decode_attention


broken, fixed = _make(True), _make(False)


def reference(q, k, v, seqlens):
    s = torch.einsum("bhd,bhsd->bhs", q.float(), k.float()) * q.shape[-1] ** -0.5
    s = s.masked_fill(torch.arange(k.shape[2]) >= seqlens[:, None, None], -torch.inf)
    return torch.einsum("bhs,bhsd->bhd", s.softmax(-1), v.float()).to(q.dtype)


def example(B=2):
    q, k, v = (torch.randn(s).bfloat16() for s in [(B, 4, 64), (B, 4, 256, 64), (B, 4, 256, 64)])
    return q, k, v, torch.randint(129, 257, (B,), dtype=torch.int32)


def prove(op):
    args = example(B=24)
    alone = torch.cat([op(*(a[b : b + 1] for a in args)) for b in range(24)])
    assert torch.equal(op(*args), alone), "a request's output depends on its neighbours"
