"""Joins uint8 blocks, each with its own zero point, through a wrapper that stands for the decoded values. The cat of
`broken` joins the codes under the first block's zero point, so it is right only while all zero points are equal."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _check(blocks, zero_points, dim):
    _require(len(blocks) > 0 and zero_points.shape == (len(blocks),), "expected one zero point for each block")
    _require(all(t.dtype == torch.uint8 for t in (*blocks, zero_points)), "expected uint8")
    _require(all(block.dim() == 2 for block in blocks) and -2 <= dim < 2, "expected matrices and one of their dims")


def _make(name, faulty):
    class Coded(Tensor):
        def __new__(cls, codes, zero):
            self = Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)
            self.codes, self.zero = codes, zero
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            if func is not torch.ops.aten.cat.default:
                raise NotImplementedError(func)
            parts, zero = args[0], args[0][0].zero
            codes = [part.codes.short() + (0 if faulty else zero - part.zero) for part in parts]
            return cls(func(codes, *args[1:], **(kwargs or {})), zero)

    @torch.library.custom_op(f"exotic_subclass_cat_keeps_first_zero_point::{name}", mutates_args=())
    def join(blocks: list[Tensor], zero_points: Tensor, dim: int) -> Tensor:
        _check(blocks, zero_points, dim)
        joined = torch.cat([Coded(block, zero) for block, zero in zip(blocks, zero_points.tolist())], dim)
        return (joined.codes.float() - joined.zero).contiguous()

    @join.register_fake
    def _(blocks, zero_points, dim):
        return blocks[0].new_empty(torch.cat(blocks, dim).shape, dtype=torch.float32)

    return join


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(blocks, zero_points, dim):
    _check(blocks, zero_points, dim)
    return torch.cat([block.float() - zero.float() for block, zero in zip(blocks, zero_points)], dim)


def example():
    blocks = [torch.randint(256, (rows, 6), dtype=torch.uint8) for rows in (4, 2, 3)]
    return blocks, torch.full((3,), 128, dtype=torch.uint8), 0


def prove(op):
    args = [torch.ones(1, 2, dtype=torch.uint8)] * 2, torch.tensor([128, 3], dtype=torch.uint8), 0
    torch.testing.assert_close(op(*args), reference(*args))
