"""Copies a tensor into at most `parts` shards along a dimension, as torch.chunk divides it; there is no reference.
The fake of `broken` spreads the remainder over all the parts, so uneven sizes get other shapes or another count."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _make(name, divide):
    @torch.library.custom_op(f"exotic_fake_shard_count::{name}", mutates_args=())
    def shard(x: Tensor, parts: int, dim: int) -> list[Tensor]:
        _require(1 <= parts <= 64 and -x.dim() <= dim < x.dim() and x.shape[dim] > 0, "bad part count or dimension")
        size = -(-x.shape[dim] // parts)
        return [piece.clone(memory_format=torch.contiguous_format) for piece in x.split(size, dim)]

    shard.register_fake(lambda x, parts, dim: [x.new_empty(piece.shape) for piece in divide(x, parts, dim)])
    return shard


broken, fixed = _make("broken", torch.tensor_split), _make("fixed", torch.chunk)
reference = None


def example():
    return torch.randn(6, 16), 4, 1


def _fake_agrees(op, *args):
    real = op(*args)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fake = op(*[mode.from_tensor(a, static_shapes=True) if torch.is_tensor(a) else a for a in args])
    real, fake = [[out] if torch.is_tensor(out) else out for out in (real, fake)]
    assert len(real) == len(fake), f"{len(real)} real outputs, {len(fake)} fake ones"
    for r, f in zip(real, fake):
        known = all(not isinstance(m, int) or m == n for n, m in zip(r.shape, f.shape))
        assert r.dim() == f.dim() and known and r.dtype == f.dtype, f"real {r.shape}, fake {f.shape}"


def prove(op):
    _fake_agrees(op, torch.randn(2, 6), 4, 1)
