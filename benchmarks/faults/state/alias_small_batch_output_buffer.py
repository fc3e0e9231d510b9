"""SiLU-and-multiply with a decode fast path. For up to 8 tokens `broken` returns a view of a persistent buffer, which
the next such call overwrites. Trigger: two calls with at most 8 tokens and the same width, while the first result is
still in use."""

import torch
import torch.nn.functional as F
from torch import Tensor

DECODE_TOKENS, _BUFFERS = 8, {}


def _kernel(x, bug):
    assert (
        x.dim() == 2
        and x.shape[1] % 2 == 0
        and x.is_contiguous()
        and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
    T, d = len(x), x.shape[1] // 2
    if bug and T <= DECODE_TOKENS:
        if (d, x.dtype) not in _BUFFERS:
            _BUFFERS[d, x.dtype] = x.new_empty(DECODE_TOKENS, d)
        out = _BUFFERS[d, x.dtype][:T]
    else:
        out = x.new_empty(T, d)
    for n in range(0, d, 256):
        end = min(n + 256, d)
        out[:, n:end] = F.silu(x[:, n:end].float()) * x[:, d + n : d + end].float()
    return out


@torch.library.custom_op("b_alias_small_batch_output_buffer::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return _kernel(x, bug=True)


@torch.library.custom_op("b_alias_small_batch_output_buffer::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return _kernel(x, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape[0], x.shape[1] // 2)


def reference(x):
    d = x.shape[-1] // 2
    return (F.silu(x[:, :d].float()) * x[:, d:].float()).to(x.dtype)


def example():
    return (torch.randn(48, 1536).bfloat16(),)


def prove(op):
    a, b = torch.randn(2, 4, 1536).bfloat16()
    first = op(a)
    op(b)
    torch.testing.assert_close(first, reference(a))
