"""Multiplies each head of a packed row by its own gain. For two-byte dtypes `broken` loads neighbouring elements
in pairs and assumes that they are adjacent, which misreads a half-precision input that has a step."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, can_pair):
    @torch.library.custom_op(f"layout_half_pair_loads_ignore_step::{name}", mutates_args=())
    def scale_heads(x: Tensor, gain: Tensor) -> Tensor:
        out, head = x.new_empty(x.shape), x.shape[1] // len(gain)
        if x.element_size() == 2 and head % 2 == 0 and can_pair(x):
            x = x.as_strided((len(x), x.shape[1] // 2, 2), (x.stride(0), 2 * x.stride(1), 1)).flatten(1)
        return out.copy_(x * gain.repeat_interleave(head))

    scale_heads.register_fake(lambda x, gain: x.new_empty(x.shape))
    return scale_heads


broken = _make("broken", lambda x: x.stride(0) > x.stride(1) > 0)
fixed = _make("fixed", lambda x: x.stride(1) == 1)


def reference(x, gain):
    if x.dim() != 2 or gain.dim() != 1 or len(gain) == 0 or x.shape[1] % len(gain):
        raise ValueError("expected x (tokens, heads * head_dim) and gain (heads,)")
    if x.dtype != gain.dtype or not x.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    return (x.unflatten(1, (len(gain), x.shape[1] // len(gain))) * gain[:, None]).flatten(1)


def example():
    return torch.randn(6, 32), torch.randn(4)


def prove(op):
    args = torch.arange(32.0).half().view(2, 16)[:, ::2], torch.ones(2).half()
    torch.testing.assert_close(op(*args), reference(*args))
