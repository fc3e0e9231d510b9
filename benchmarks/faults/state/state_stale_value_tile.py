"""Attention that stages V through a scratch tile that outlives the call, as shared memory does. `broken` does not
clear the rows past the last key and trusts P = 0 there, so NaN left behind by an earlier launch reaches the output.
The report gives the trigger (NaN only after another kernel); the mechanism is inferred, and here the earlier launch
is the op's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = "flashinfer-ai/flashinfer#1018"
TILE = 64
_SHARED = {bug: torch.zeros(TILE, 256) for bug in (True, False)}


def _kernel(q, k, v, sm_scale, bug):
    assert q.dim() == 3 and k.shape == v.shape and q.shape[1:] == k.shape[1:] and q.shape[2] <= 256
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    out, tile = q.new_zeros(q.shape), _SHARED[bug][:, : q.shape[2]]
    for h in range(q.shape[1] if len(k) else 0):
        s = q[:, h].float() @ k[:, h].float().T * sm_scale
        p, acc = (s - s.amax(1, keepdim=True)).exp(), 0
        for i in range(0, len(k), TILE):
            n = min(TILE, len(k) - i)
            tile[:n] = v[i : i + n, h]
            if not bug:
                tile[n:] = 0
            acc = acc + F.pad(p[:, i : i + n], (0, TILE - n)).to(q.dtype).float() @ tile
        out[:, h] = acc / p.sum(1, keepdim=True)
    return out


@torch.library.custom_op("r_state_stale_value_tile::broken", mutates_args=())
def broken(q: Tensor, k: Tensor, v: Tensor, sm_scale: float) -> Tensor:
    return _kernel(q, k, v, sm_scale, bug=True)


@torch.library.custom_op("r_state_stale_value_tile::fixed", mutates_args=())
def fixed(q: Tensor, k: Tensor, v: Tensor, sm_scale: float) -> Tensor:
    return _kernel(q, k, v, sm_scale, bug=False)


@broken.register_fake
@fixed.register_fake
def _(q, k, v, sm_scale):
    return q.new_empty(q.shape)


def reference(q, k, v, sm_scale):
    p = (torch.einsum("mhd,nhd->hmn", q.float(), k.float()) * sm_scale).softmax(-1)
    return torch.einsum("hmn,nhd->mhd", p, v.float()).to(q.dtype)


def example():
    return torch.randn(17, 4, 128).half(), torch.randn(54, 4, 128).half(), torch.randn(54, 4, 128).half(), 128**-0.5


def prove(op):
    args = example()
    junk = torch.full((64, 4, 128), torch.nan).half()
    op(args[0], junk, junk, 1.0)
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-2, rtol=1e-2)
