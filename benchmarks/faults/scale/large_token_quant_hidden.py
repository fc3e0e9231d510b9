"""Dynamic per-token int8 quantisation. A row of up to 8192 elements fits one block and longer rows loop. The loop of
`broken` overwrites the running maximum, so the scale comes from the last block alone and larger values saturate.
Trigger: hidden > 8192 (14336)."""

import torch
from torch import Tensor

MAX_BLOCK = 8192


def _kernel(x, bug):
    assert (
        x.dim() == 2
        and x.shape[1] > 0
        and x.is_contiguous()
        and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
    top, q = torch.zeros(len(x), 1), torch.empty(x.shape, dtype=torch.int8)
    for n in range(0, x.shape[1], MAX_BLOCK):
        block = x[:, n : n + MAX_BLOCK].float().abs().amax(1, keepdim=True)
        top = block if bug else torch.maximum(top, block)
    scale = top.clamp(min=1e-10) / 127
    for n in range(0, x.shape[1], MAX_BLOCK):
        q[:, n : n + MAX_BLOCK] = (x[:, n : n + MAX_BLOCK].float() / scale).round().clamp(-127, 127).to(torch.int8)
    return q, scale


@torch.library.custom_op("b_large_token_quant_hidden::broken", mutates_args=())
def broken(x: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(x, bug=True)


@torch.library.custom_op("b_large_token_quant_hidden::fixed", mutates_args=())
def fixed(x: Tensor) -> tuple[Tensor, Tensor]:
    return _kernel(x, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], 1, dtype=torch.float32)


def reference(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return (x.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


def example():
    return (torch.randn(16, 2048).bfloat16(),)


def prove(op):
    x = torch.randn(16, 14336).bfloat16()
    torch.testing.assert_close(op(x), reference(x))
