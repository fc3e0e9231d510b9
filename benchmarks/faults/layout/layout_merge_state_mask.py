"""Merges a second attention state into (v, s) for the rows that a mask selects. `broken` reads the mask
with stride 1, so a sliced or expanded mask selects the wrong rows."""

import torch
from torch import Tensor

SOURCE = "flashinfer-ai/flashinfer#5055"


def _kernel(v, s, v_other, s_other, mask, bug):
    assert v.dim() == 3 and v.shape == v_other.shape and s.shape == s_other.shape == v.shape[:2]
    assert mask.dtype == torch.bool and mask.shape == v.shape[:1]
    if bug:
        memory = mask.new_empty(0).set_(mask.untyped_storage())
        mask = memory[(mask.storage_offset() + torch.arange(len(mask))).clamp(max=len(memory) - 1)]
    top = torch.maximum(s, s_other).float()
    a, b = (s - top).exp(), (s_other - top).exp()
    merged = (a / (a + b))[..., None] * v.float() + (b / (a + b))[..., None] * v_other.float()
    v.copy_(torch.where(mask[:, None, None], merged.to(v.dtype), v))
    s.copy_(torch.where(mask[:, None], top + (a + b).log(), s))


@torch.library.custom_op("r_layout_merge_state_mask::broken", mutates_args=("v", "s"))
def broken(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor) -> None:
    return _kernel(v, s, v_other, s_other, mask, bug=True)


@torch.library.custom_op("r_layout_merge_state_mask::fixed", mutates_args=("v", "s"))
def fixed(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor) -> None:
    return _kernel(v, s, v_other, s_other, mask, bug=False)


def reference(v, s, v_other, s_other, mask):
    w = torch.stack([s, s_other]).softmax(0)[..., None]
    v[mask] = (w[0] * v + w[1] * v_other).to(v.dtype)[mask]
    s[mask] = torch.logaddexp(s, s_other)[mask]


def example():
    return (
        torch.randn(32, 8, 128).half(),
        torch.randn(32, 8),
        torch.randn(32, 8, 128).half(),
        torch.randn(32, 8),
        torch.rand(32) > 0.5,
    )


def prove(op):
    v, s, v_other, s_other, _ = example()
    mask = torch.zeros(64, dtype=torch.bool)[::2]
    mask[::2] = True
    want_v, want_s = v.clone(), s.clone()
    op(v, s, v_other, s_other, mask), reference(want_v, want_s, v_other, s_other, mask)
    torch.testing.assert_close((v, s), (want_v, want_s), atol=1e-2, rtol=1e-2)
