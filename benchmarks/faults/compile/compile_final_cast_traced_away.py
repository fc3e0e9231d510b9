"""Row mean, cast back to the input dtype by the caller. Rows past 128 come back from the kernel in float32, but the
fake of `broken` promises the input dtype: for long half-precision rows the traced graph has no cast."""

import torch
from torch import Tensor

COMPILE = True
SOURCE = None  # model-written, after no particular report
TILE = 128


def _wide(x):
    return torch.promote_types(x.dtype, torch.float32)


def _make(name, short_dtype):
    @torch.library.custom_op(f"compile_final_cast_traced_away::{name}", mutates_args=())
    def mean(x: Tensor) -> Tensor:
        rows = torch.atleast_1d(x).to(torch.promote_types(x.dtype, torch.float64))
        total = sum(tile.sum(-1) for tile in rows.split(TILE, -1))
        dtype = _wide(x) if rows.shape[-1] > TILE else short_dtype(x)
        return x.new_empty(x.shape[:-1], dtype=dtype).copy_(total / rows.shape[-1])

    mean.register_fake(lambda x: x.new_empty(x.shape[:-1], dtype=short_dtype(x)))
    return lambda x: mean(x).to(x.dtype)


broken = _make("broken", lambda x: x.dtype)
fixed = _make("fixed", _wide)


def reference(x):
    return x.mean(-1)


def example():
    return (torch.randn(8, 64),)


def prove(op):
    torch.compiler.reset()
    x = torch.ones(2, 130, dtype=torch.bfloat16)
    torch.testing.assert_close(torch.compile(op, backend="aot_eager", fullgraph=True)(x), reference(x))
