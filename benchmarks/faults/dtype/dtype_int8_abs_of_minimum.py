"""Sum of absolute values of each int8 or uint8 row, as int32. `broken` takes the absolute value before it widens,
and in int8 the absolute value of -128 is -128."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _check(codes):
    _require(codes.dim() == 2 and codes.dtype in (torch.int8, torch.uint8), "expected an 8-bit matrix")


def _make(name, magnitude):
    @torch.library.custom_op(f"exotic_dtype_int8_abs_of_minimum::{name}", mutates_args=())
    def l1(codes: Tensor) -> Tensor:
        _check(codes)
        total = codes.new_zeros(len(codes), dtype=torch.int32)
        for tile in codes.split(16, 1):
            total += magnitude(tile).sum(1, dtype=torch.int32)
        return total

    l1.register_fake(lambda codes: codes.new_empty(codes.shape[0], dtype=torch.int32))
    return l1


broken = _make("broken", lambda tile: tile.abs().int())
fixed = _make("fixed", lambda tile: tile.int().abs())


def reference(codes):
    _check(codes)
    return codes.long().abs().sum(1).int()


def example():
    return (torch.randint(-100, 101, (6, 40), dtype=torch.int8),)


def prove(op):
    codes = torch.tensor([[-128, 5]], dtype=torch.int8)
    torch.testing.assert_close(op(codes), reference(codes))
