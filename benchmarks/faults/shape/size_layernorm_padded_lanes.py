"""LayerNorm with one power-of-two block per row. `broken` does not mask x - mean again, so every padded lane adds
mean^2 to the variance. Trigger: a hidden size that is no power of two (768), visible when the rows' mean is not near
zero."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _kernel(x, weight, bias, eps, bug):
    assert x.dim() >= 1 and weight.shape == bias.shape == x.shape[-1:] and x.shape[-1] > 0 and eps > 0
    assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    N = x.shape[-1]
    block = 1 << (N - 1).bit_length()
    row = F.pad(x.reshape(-1, N).float(), (0, block - N))
    bar = row - row.sum(1, keepdim=True) / N
    if not bug:
        bar = torch.where(torch.arange(block) < N, bar, 0)
    rstd = ((bar * bar).sum(1, keepdim=True) / N + eps).rsqrt()
    return x.new_empty(x.shape).copy_((bar[:, :N] * rstd * weight.float() + bias.float()).reshape(x.shape))


@torch.library.custom_op("b_size_layernorm_padded_lanes::broken", mutates_args=())
def broken(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return _kernel(x, weight, bias, eps, bug=True)


@torch.library.custom_op("b_size_layernorm_padded_lanes::fixed", mutates_args=())
def fixed(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return _kernel(x, weight, bias, eps, bug=False)


@broken.register_fake
@fixed.register_fake
def _(x, weight, bias, eps=1e-5):
    return x.new_empty(x.shape)


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)


def example():
    return torch.randn(4, 16, 1024).half(), (1 + 0.1 * torch.randn(1024)).half(), (0.1 * torch.randn(1024)).half(), 1e-5


def prove(op):
    x, w, b = (t[..., :768].contiguous() for t in example()[:3])
    torch.testing.assert_close(op(x + 1, w, b), reference(x + 1, w, b), atol=1e-2, rtol=1e-2)
