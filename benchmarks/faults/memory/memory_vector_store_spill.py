"""Writes a ReLU into `out` with stores of four lanes. `broken` does not mask the last store of a row, so it zeroes
up to three elements beyond the row when `out` is a slice of a wider buffer."""

import torch
from torch import Tensor


@torch.library.custom_op("h_memory_vector_store_spill::broken", mutates_args=("out",))
def broken(x: Tensor, out: Tensor) -> None:
    result = x.relu()
    if out.numel() and out.stride(1) == 1:
        width = (out.shape[1] + 3) // 4 * 4
        end = out.storage_offset() + (out.shape[0] - 1) * out.stride(0) + width
        if end * out.element_size() <= out.untyped_storage().nbytes():
            out.as_strided((out.shape[0], width), out.stride()).zero_()
    out.copy_(result)


@torch.library.custom_op("h_memory_vector_store_spill::fixed", mutates_args=("out",))
def fixed(x: Tensor, out: Tensor) -> None:
    result = x.relu()
    out.copy_(result)


@broken.register_fake
@fixed.register_fake
def _(x, out):
    return None


def reference(x, out):
    if not (x.dim() == 2 and x.shape == out.shape and x.dtype == out.dtype and x.is_floating_point()):
        raise ValueError("expected like matrices")
    out.copy_(x.relu())


def example():
    return torch.randn(8, 16), torch.zeros(8, 16)


def prove(op):
    buffer = torch.ones(2, 8)
    op(torch.ones(2, 5), buffer[:, :5])
    torch.testing.assert_close(buffer, torch.ones(2, 8))
