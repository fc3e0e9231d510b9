"""Compiles and calls the kernels of cpu.cpp."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from impl import cxx
from impl.cuda import CompileError, warn_of_fallback
from impl.semi_structured.format import FLOAT8
from impl.semi_structured.tiles import tile_columns, tile_counts

MOST_ROWS = 32  # beyond these, unpacking for a dense product is faster
_EXPONENT_BITS = {torch.float32: 8, torch.bfloat16: 8, torch.float16: 5, FLOAT8: 4}


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for weights of this dtype, or None after a warning if they cannot be built."""
    defines = {"ITEMSIZE": dtype.itemsize, "EXPONENT_BITS": _EXPONENT_BITS.get(dtype, 0)}
    try:
        kernels = cxx.load_library(Path(__file__).with_name("cpu.cpp"), defines)
    except CompileError as error:
        warn_of_fallback(torch.device("cpu"), str(error))
        return None
    sizes_and_threads = [ctypes.c_long] * 3 + [ctypes.c_int]
    kernels.unpack.argtypes = [ctypes.c_void_p] * 3 + sizes_and_threads
    if dtype in _EXPONENT_BITS:
        kernels.multiply.argtypes = [ctypes.c_void_p] * 4 + sizes_and_threads
    return kernels


def can_multiply(rows: int, dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and rows <= MOST_ROWS and dtype in _EXPONENT_BITS and library(dtype) is not None


def multiply(x: Tensor, values: Tensor, metadata: Tensor, features: int) -> Tensor:
    """`x @ W.T` in float32, where `can_multiply` allows it."""
    kernels, columns = library(values.dtype), x.shape[-1]
    assert kernels is not None
    x = x.float()
    if missing := -columns % tile_columns(values.dtype):
        x = pad(x, (0, missing))
    x, y = x.contiguous(), x.new_empty(*x.shape[:-1], features)
    _, depth = tile_counts(features, columns, values.dtype)
    addresses = values.data_ptr(), metadata.data_ptr(), x.data_ptr(), y.data_ptr()
    kernels.multiply(*addresses, y.numel() // features, features, depth, torch.get_num_threads())
    return y
