"""Decode-step attention scores with grouped keys. `broken` maps a query head to its key head by remainder, which
agrees with division only for one key head or as many as there are query heads."""

import torch


def broken(q, k):
    head = torch.arange(q.shape[1]) % k.shape[1]
    return (k.double().index_select(1, head) * q.double().unsqueeze(2)).sum(-1).to(q.dtype)


def fixed(q, k):
    head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    return (k.double().index_select(1, head) * q.double().unsqueeze(2)).sum(-1).to(q.dtype)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(q, k):
    if not (q.dim() == 3 and k.dim() == 4 and _bounded(q, k)):
        raise ValueError("expected bounded q (b, h, d) and k (b, g, n, d)")
    if not (q.shape[0] == k.shape[0] and q.shape[2] == k.shape[3]):
        raise ValueError("expected equal batch and feature sizes")
    if not (0 < k.shape[1] <= q.shape[1] and q.shape[1] % k.shape[1] == 0):
        raise ValueError("expected whole groups of heads")
    keys = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return torch.einsum("bhd,bhnd->bhn", q.double(), keys).to(q.dtype)


def example():
    return torch.randn(2, 4, 16), torch.randn(2, 4, 8, 16)


def prove(op):
    args = torch.randn(1, 4, 3), torch.randn(1, 2, 5, 3)
    torch.testing.assert_close(op(*args), reference(*args))
