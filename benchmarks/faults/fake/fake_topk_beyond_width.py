"""The largest min(k, width) entries of each row and their columns; as in torch.topk, ties may come in any order, and
this kernel prefers the last. The fake of `broken` always reports k columns, which is wrong when k exceeds the width."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, k):
    _floats(x)
    _require(x.dim() == 2 and k >= 0 and not x.isnan().any(), "expected a matrix without NaN and k >= 0")


def _make(name, columns):
    @torch.library.custom_op(f"exotic_fake_topk_beyond_width::{name}", mutates_args=())
    def topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        _check(x, k)
        index = x.argsort(dim=1, stable=True).flip(1)[:, :k].clone(memory_format=torch.contiguous_format)
        return x.gather(1, index), index

    @topk.register_fake
    def _(x, k):
        shape = x.shape[0], columns(k, x.shape[1])
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)

    return topk


broken, fixed = _make("broken", lambda k, width: k), _make("fixed", torch.sym_min)


def reference(x, k):
    _check(x, k)
    return tuple(x.topk(min(k, x.shape[1]), dim=1))


def example():
    return torch.randn(5, 24), 4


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
    _fake_agrees(op, torch.randn(2, 3), 4)
