"""Token shift (previous token minus this one) with a cache, dense or packed by `cu_seqlens`. On packed input `broken` takes
the one-token decode path when the longest sequence is as long as the number of sequences, so every token is paired with the cache."""

import itertools

import torch

KIND = "shape"
SOURCE = "fla-org/flash-linear-attention#1194"
COMPILE = False


def _make(bug):
    def token_shift(x, cache, cu_seqlens=None):
        B, T, D = x.shape
        if cu_seqlens is None:
            bounds = [b * T for b in range(B + 1)]
        else:
            bounds = cu_seqlens.tolist()
            assert B == 1 and bounds[0] == 0 and bounds[-1] == T
        spans = list(itertools.pairwise(bounds))
        assert cache.shape == (len(spans), D) and cache.dtype == x.dtype and all(lo < hi for lo, hi in spans)
        longest = max((hi - lo for lo, hi in spans), default=0)
        decode = longest == 1 or (bug and cu_seqlens is not None and longest == len(spans))
        flat, y, cache_out = x.reshape(B * T, D), x.new_empty(B * T, D), cache.new_empty(cache.shape)
        for n, (lo, hi) in enumerate(spans):
            before = cache[n : n + 1] if decode else torch.cat([cache[n : n + 1], flat[lo : hi - 1]])
            y[lo:hi] = before.float() - flat[lo:hi].float()
            cache_out[n] = flat[hi - 1]
        return y.view(B, T, D), cache_out

    return token_shift


broken, fixed = _make(True), _make(False)


def reference(x, cache, cu_seqlens=None):
    if cu_seqlens is None:
        return torch.cat([cache[:, None], x[:, :-1]], 1) - x, x[:, -1].clone()
    before = x.roll(1, 1)
    before[0, cu_seqlens[:-1].long()] = cache
    return before - x, x[0, cu_seqlens[1:].long() - 1]


def example():
    return torch.randn(2, 32, 64).bfloat16(), torch.randn(2, 64).bfloat16()


def more_examples():
    cu_seqlens = torch.tensor([0, 20, 29, 64], dtype=torch.int32)
    return [((torch.randn(1, 64, 64).bfloat16(), torch.randn(3, 64).bfloat16()), {"cu_seqlens": cu_seqlens})]


def prove(op):
    args = (
        torch.randn(1, 7, 64).bfloat16(),
        torch.randn(3, 64).bfloat16(),
        torch.tensor([0, 3, 4, 7], dtype=torch.int32),
    )
    torch.testing.assert_close(op(*args), reference(*args))
