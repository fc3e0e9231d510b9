"""Run-length encoding of a vector of ids: each run's id and length. The fake of `broken` gives both outputs the
input's length, which holds only while no two neighbours are equal."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _check(ids):
    _require(ids.dim() == 1 and ids.dtype in (torch.int32, torch.int64), "expected an integer vector")


def _make(name, runs):
    @torch.library.custom_op(f"exotic_fake_runs_assumed_single::{name}", mutates_args=())
    def encode(ids: Tensor) -> tuple[Tensor, Tensor]:
        _check(ids)
        first = torch.ones(len(ids), dtype=torch.bool)
        first[1:] = ids[1:] != ids[:-1]
        starts = first.nonzero()[:, 0]
        return ids[starts], starts.diff(append=torch.tensor([len(ids)]))

    @encode.register_fake
    def _(ids):
        count = runs(ids)
        return ids.new_empty(count), ids.new_empty(count, dtype=torch.int64)

    return encode


broken = _make("broken", lambda ids: ids.shape[0])
fixed = _make("fixed", lambda ids: torch.library.get_ctx().new_dynamic_size())


def reference(ids):
    _check(ids)
    return torch.unique_consecutive(ids, return_counts=True)


def example():
    return (torch.randperm(20),)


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
    _fake_agrees(op, torch.tensor([4, 4, 1, 1, 1]))
