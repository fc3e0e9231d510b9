"""Linear layer over packed int4 weights with group scales. A single input row takes a matrix-vector path, and in
`broken` that path steps through the packed weight by its width, so it misreads padded rows."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _assume_dense(packed):
    padded = packed.stride(1) == 1 and packed.stride(0) > packed.shape[1]
    return packed.as_strided(packed.shape, (packed.shape[1], 1)) if padded else packed


def _make(name, vector_view):
    @torch.library.custom_op(f"layout_int4_single_row_pitch::{name}", mutates_args=())
    def linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        acc = torch.promote_types(x.dtype, torch.float32)
        packed = vector_view(packed) if len(x) == 1 else packed
        total, half = x.new_zeros(len(x), len(packed), dtype=acc), packed.shape[1] // scales.shape[1]
        for part, pairs, scale in zip(x.to(acc).split(2 * half, 1), packed.split(half, 1), scales.unbind(1)):
            low, high = (pairs & 15).to(acc) - 8, (pairs >> 4).to(acc) - 8
            total += (part[:, ::2] @ low.t() + part[:, 1::2] @ high.t()) * scale.to(acc)
        return total.to(x.dtype)

    linear.register_fake(lambda x, packed, scales: x.new_empty(x.shape[0], packed.shape[0]))
    return linear


broken = _make("broken", _assume_dense)
fixed = _make("fixed", torch.Tensor.contiguous)


def reference(x, packed, scales):
    if not x.dim() == packed.dim() == scales.dim() == 2 or packed.dtype != torch.uint8:
        raise ValueError("expected x (m, k), uint8 packed (n, k / 2) and scales (n, groups)")
    if x.shape[1] != 2 * packed.shape[1] or len(scales) != len(packed) or 0 in (x.shape[1], scales.shape[1]):
        raise ValueError("sizes do not match")
    if packed.shape[1] % scales.shape[1]:
        raise ValueError("groups must hold whole bytes and divide the row")
    if x.dtype != scales.dtype or not x.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    if not all((t.double().abs() <= 1e6).all() for t in (x, scales)):
        raise ValueError("expected magnitudes of at most 1e6")
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1).double() - 8
    weight = codes * scales.double().repeat_interleave(x.shape[1] // scales.shape[1], 1)
    return (x.double() @ weight.t()).to(x.dtype)


def example():
    return torch.randn(5, 32), torch.randint(0, 256, (6, 16), dtype=torch.uint8), torch.rand(6, 4) / 4 + 0.1


def prove(op):
    args = torch.ones(1, 4), torch.arange(12, dtype=torch.uint8).view(3, 4)[:, :2], torch.ones(3, 1)
    torch.testing.assert_close(op(*args), reference(*args))
