"""Expands packed int4 codes with one scale a group. Codes become floats as 1024 + code; `broken` applies the scale
before it removes that bias and keeps the leading term in the scales' dtype, where float16 overflows from 64 on."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _scale_first(biased, scale):
    leading = (scale * 1024).double()
    return leading + (biased.double() - 1024) * scale.double() - 1032 * scale.double()


def _bias_first(biased, scale):
    return (biased - 1032).to(scale.dtype) * scale


def _make(name, expand):
    @torch.library.custom_op(f"dtype_int4_magic_bias_overflows::{name}", mutates_args=())
    def dequantize(packed: Tensor, scales: Tensor, group: int) -> Tensor:
        out = scales.new_empty(packed.shape[0], packed.shape[1] * 2)
        scale = scales[:, torch.arange(0, out.shape[1], 2) // group]
        for lane, codes in enumerate((packed & 15, packed >> 4)):
            out[:, lane::2] = expand((codes.short() | 0x6400).view(torch.float16), scale)
        return out

    dequantize.register_fake(lambda packed, scales, group: scales.new_empty(packed.shape[0], packed.shape[1] * 2))
    return dequantize


broken = _make("broken", _scale_first)
fixed = _make("fixed", _bias_first)


def reference(packed, scales, group):
    if packed.dim() != 2 or packed.dtype != torch.uint8 or group < 2 or group % 2 or packed.shape[1] * 2 % group:
        raise ValueError("expected uint8 pairs of codes and an even group size that divides the row")
    if scales.shape != (packed.shape[0], packed.shape[1] * 2 // group) or not scales.is_floating_point():
        raise ValueError("expected one float scale for each group")
    if not (scales.double().abs() <= 8000).all():
        raise ValueError("scales above 8000 leave the range of float16")
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1).double() - 8
    return (codes * scales.double().repeat_interleave(group, 1)).to(scales.dtype)


def example():
    return torch.randint(0, 256, (6, 16), dtype=torch.uint8), torch.rand(6, 4) + 0.5, 8


def prove(op):
    args = torch.tensor([[0x9A]], dtype=torch.uint8), torch.tensor([[100.0]]).half(), 2
    torch.testing.assert_close(op(*args), reference(*args))
