"""Moves each average in a list towards its parameter, in place. The launcher of `broken` passes the decay as a
C float whatever the tensors' dtype, so float64 averages get only single precision."""

import ctypes

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(averages, params, decay):
    _require(len(averages) == len(params) and 0 <= decay <= 1, "expected equal lists and a decay in [0, 1]")
    for average, param in zip(averages, params):
        _floats(average, param)
        _require(average.shape == param.shape, "shapes must agree")


def _make(name, scalar):
    @torch.library.custom_op(f"exotic_dtype_scalar_passed_as_single::{name}", mutates_args=("averages",))
    def ema_(averages: list[Tensor], params: list[Tensor], decay: float) -> None:
        _check(averages, params, decay)
        for average, param in zip(averages, params):
            average.copy_(_wide(average) * scalar(decay).value + _wide(param) * scalar(1 - decay).value)

    ema_.register_fake(lambda averages, params, decay: None)
    return ema_


broken, fixed = _make("broken", ctypes.c_float), _make("fixed", ctypes.c_double)


def reference(averages, params, decay):
    _check(averages, params, decay)
    _bounded(1e4, *averages, *params)
    with torch.no_grad():
        for average, param in zip(averages, params):
            average.copy_(torch.lerp(param.double(), average.double(), decay))


def example():
    return [torch.randn(4, 6), torch.randn(9)], [torch.randn(4, 6), torch.randn(9)], 0.9


def prove(op):
    average = torch.full((3,), 1000.0, dtype=torch.float64)
    op([average], [-9 * average], 0.9)
    torch.testing.assert_close(average, torch.zeros_like(average))
