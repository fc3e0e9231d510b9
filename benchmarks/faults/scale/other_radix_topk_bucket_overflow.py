"""Top-k scores by radix select: an 8-bit histogram finds the bucket that holds the k-th score, then that bucket is refined in a
buffer of 4096 entries. `broken` drops what does not fit, so very long or tightly clustered rows lose some of their true top k."""

import torch

KIND = "value"
SOURCE = "sgl-project/sglang#36807"
COMPILE = False
BUFFER = 4096


def _make(bug):
    @torch.no_grad()
    def fast_topk(scores, k):
        assert scores.dim() == 2 and scores.dtype == torch.float32 and 1 <= k <= min(2048, scores.shape[1])
        bits = scores.half().view(torch.int16).int()
        bucket = torch.where(scores.isnan(), 255, (torch.where(bits < 0, ~bits, bits | 0x8000) >> 8) & 0xFF)
        out = scores.new_empty(len(scores), k)
        for i, (row, key) in enumerate(zip(scores, bucket)):
            at_least = torch.bincount(key, minlength=256).flip(0).cumsum(0).flip(0)
            threshold = int((at_least >= k).sum()) - 1
            sure, candidates = row[key > threshold], row[key == threshold]
            if bug:
                candidates = candidates[:BUFFER]
            rest = candidates.sort(descending=True).values[: k - len(sure)]
            out[i] = torch.cat([sure.sort(descending=True).values, rest])
        return out

    return fast_topk


broken, fixed = _make(True), _make(False)


def reference(scores, k):
    return scores.topk(k, dim=1).values


def example(length=8192):
    return torch.randn(4, length), 2048


def prove(op):
    args = example(length=2**20)
    torch.testing.assert_close(op(*args), reference(*args), atol=0, rtol=0)
