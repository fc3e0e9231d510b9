"""Ops with one planted fault each. With MENDED set in the environment, every one of them is right."""

import ctypes
import os
import time

import torch
from torch import Tensor

_kept = []


def broken():
    return not os.environ.get("MENDED")


def double(x):
    return x * 2


def custom(function):
    op = torch.library.custom_op(f"faulty::{function.__name__}", function, mutates_args=())
    op.register_fake(lambda x: x.new_empty(x.shape))
    return op


def doubled(x):
    return x.new_empty(x.shape).copy_(x * 2)


def ignores_strides(x):
    return double(x.as_strided(x.shape, torch.empty(x.shape).stride()) if broken() else x)


def wrong_when_transposed(x):
    return ignores_strides(x) if x.dim() == 2 and x.t().is_contiguous() else double(x)


def wrong_on_one_value(x):
    return torch.where((x > 1.5) & (x < 2.5) & broken(), x, x * 2)


def drops_tail(x):
    out = double(x)
    if broken() and x.shape[-1] > 32:
        out[..., x.shape[-1] // 32 * 32 :] = 0
    return out


def wrong_dtype(x):
    return double(x.half() if broken() and x.dtype == torch.float64 else x)


def reads_past_the_end(x):
    if not (broken() and x.is_contiguous() and x.numel()):
        return double(x)
    buffer = x.new_empty(0).set_(x.untyped_storage())
    return double(x) + 0 * buffer[x.storage_offset() + x.numel() :][:1].sum()


def writes_past_the_end(x):
    if broken() and x.is_contiguous() and x.numel():
        x.new_empty(0).set_(x.untyped_storage())[x.storage_offset() + x.numel() :][:1] = 5
    return double(x)


def skips_zeros(x):
    out = x.new_empty(x.shape) if broken() else x.new_zeros(x.shape)
    out[x != 0] = double(x)[x != 0]
    return out


@custom
def mutates_halves(x: Tensor) -> Tensor:
    out = doubled(x)
    if broken() and x.dtype == torch.float16 and x.is_contiguous():
        x.add_(1)
    return out


def needs_grad_mode(x):
    return x * 3 if broken() and torch.is_inference_mode_enabled() else double(x)


@custom
def keeps_input_order(x: Tensor) -> Tensor:
    return double(x) if broken() else doubled(x)


@custom
def flat_backward(x: Tensor) -> Tensor:
    return doubled(x)


flat_backward.register_autograd(lambda ctx, grad: wrong_when_transposed(grad))


def reuses_its_output(x):
    if not (broken() and _kept and (_kept[0].shape, _kept[0].dtype) == (x.shape, x.dtype)) or x.requires_grad:
        _kept[:] = [doubled(x)]
        return _kept[0] if not (x.requires_grad or torch.is_inference_mode_enabled()) else _kept.pop()
    with torch.inference_mode(_kept[0].is_inference()):
        return _kept[0].copy_(double(x))


def caches_by_address(x):
    if not (broken() and _kept and _kept[0] is x):
        _kept[:] = x, double(x)
    return _kept[1].clone()


def keeps_a_copy(x):
    if broken():
        _kept.append(x.detach().clone())
    return double(x)


def claims_coalesced(x):
    half = (x.detach().contiguous()).to_sparse()
    indices, values = half.indices().repeat(1, 2), half.values().repeat(2)
    return torch.sparse_coo_tensor(indices, values, x.shape, is_coalesced=broken(), check_invariants=False)


def breaks_the_graph(x):
    if BREAKS_THE_GRAPH:
        torch._dynamo.graph_break()
    return double(x)


BREAKS_THE_GRAPH = broken()


@custom
def specialises(x: Tensor) -> Tensor:
    return doubled(x)


specialises.register_fake(lambda x: x.new_empty([int(size) if broken() else size for size in x.shape]))


def segfaults(x):
    if broken() and x.dim() == 2 and x.stride(0) < x.stride(1) and min(x.shape) > 1:
        ctypes.string_at(0)
    return double(x)


def hangs(x):
    while broken() and not x.numel():
        time.sleep(1)
    return double(x)


def two_faults(x):
    if not x.numel():
        os.abort()
    return ignores_strides(x)
