"""Causal attention in which the queries are the last positions of the key sequence. `broken` anchors the
mask at the first key, which is the same thing only when there are as many queries as keys."""

import torch
from torch import Tensor

SOURCE = "thu-ml/SageAttention#372"


def _attend(q, k, v, first_position):
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    query_position = first_position + torch.arange(q.shape[-2])
    future = torch.arange(k.shape[-2]) > query_position[:, None]
    return q.new_empty(q.shape).copy_(scores.masked_fill(future, -torch.inf).softmax(-1) @ v.double())


@torch.library.custom_op("a_square_causal::broken", mutates_args=())
def broken(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attend(q, k, v, 0)


@torch.library.custom_op("a_square_causal::fixed", mutates_args=())
def fixed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attend(q, k, v, k.shape[-2] - q.shape[-2])


@broken.register_fake
@fixed.register_fake
def _(q, k, v):
    return q.new_empty(q.shape)


def reference(q, k, v):
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError("expected float tensors of one dtype")
    if k.shape != v.shape or q.shape[:-2] != k.shape[:-2] or not q.shape[-1] == k.shape[-1] > 0:
        raise ValueError("batch and feature sizes must agree")
    queries, keys = q.shape[-2], k.shape[-2]
    if queries > keys:
        raise ValueError("more queries than keys")
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.double()).to(q.dtype)


def example():
    return torch.randn(2, 8, 16), torch.randn(2, 8, 16), torch.randn(2, 8, 16)


def prove(op):
    args = torch.ones(1, 2), torch.ones(3, 2), torch.arange(6.0).view(3, 2)
    torch.testing.assert_close(op(*args), reference(*args))
