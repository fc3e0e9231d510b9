"""Grouped GEMM: out[rows of expert e] = x[rows of e] @ w[e].T. Rows past the last offset are left alone. `broken`
takes N as the row stride of out, so it writes to the wrong places when out is a column slice of a wider buffer."""

import itertools

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTS = (torch.int32, torch.int64)


def _kernel(x, w, offsets, out, bug):
    assert x.dtype in FLOATS and x.dtype == w.dtype == out.dtype and offsets.dtype in INTS, "unsupported dtype"
    assert x.dim() == 2 and w.dim() == 3, "bad ranks"
    (M, K), (E, N, _) = x.shape, w.shape
    assert w.shape[2] == K and out.shape == (M, N) and offsets.shape == (E + 1,), "bad shapes"
    off = offsets.tolist()
    assert off[0] == 0 and off[-1] <= M and off == sorted(off), "offsets must rise from 0 to at most M"
    if out.numel() == 0:
        return
    assert (N == 1 or out.stride(1) == 1) and (M == 1 or out.stride(0) >= N), "out must be row major"
    assert all(not t.numel() or t.untyped_storage().data_ptr() != out.untyped_storage().data_ptr() for t in (x, w)), (
        "out must not share memory with an input"
    )
    if off[-1] and K:
        assert float(x[: off[-1]].abs().max()) * float(w.abs().max()) * K < 1e38, (
            "inputs must be finite and not overflow float32"
        )
    dst = out.as_strided((M, N), (N, 1)) if bug else out
    for e, (a, b) in enumerate(itertools.pairwise(off)):
        acc = torch.zeros(b - a, N)
        for j in range(0, K, 64):
            acc.addmm_(x[a:b, j : j + 64].float(), w[e, :, j : j + 64].float().T)
        dst[a:b] = acc


@torch.library.custom_op("b3_grouped_gemm_out_buffer::broken", mutates_args=("out",))
def broken(x: Tensor, w: Tensor, offsets: Tensor, out: Tensor) -> None:
    return _kernel(x, w, offsets, out, bug=True)


@torch.library.custom_op("b3_grouped_gemm_out_buffer::fixed", mutates_args=("out",))
def fixed(x: Tensor, w: Tensor, offsets: Tensor, out: Tensor) -> None:
    return _kernel(x, w, offsets, out, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, w, offsets, out):
    return None


def reference(x, w, offsets, out):
    off = offsets.tolist()
    for e, (a, b) in enumerate(itertools.pairwise(off)):
        out[a:b] = x[a:b].float() @ w[e].float().T


def example():
    return (
        torch.randn(64, 128).bfloat16(),
        (torch.randn(4, 48, 128) * 0.1).bfloat16(),
        torch.tensor([0, 10, 32, 40, 64]).int(),
        torch.zeros(64, 48).bfloat16(),
    )


def prove(op):
    args = *example()[:3], torch.zeros(64, 96).bfloat16()[:, 48:]
    want = [a.clone() if isinstance(a, Tensor) else a for a in args]
    torch.testing.assert_close((op(*args), list(args)), (reference(*want), want), atol=2e-2, rtol=2e-2)
