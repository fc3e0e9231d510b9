"""The few calls that we make to the CUDA driver.

They go through ctypes, which takes ready-made argument blocks: a launch then converts no arguments one by one.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
_SHARED_SIZE_BYTES = 1  # CUfunction_attribute
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97  # CUdevice_attribute
_TENSOR_MAP_TYPES = {1: 0, 2: 1, 4: 2}  # element size -> the unsigned CUtensorMapDataType
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # the bytes in a row of a box -> CUtensorMapSwizzle
_L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
_TENSOR_MAP_BYTES = 128


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


class DeviceInfo(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for

    @property
    def architecture(self) -> str:
        """NVRTC's name for the device. Hopper's `wgmma` exists only under the "a" name."""
        return "sm_90a" if self.capability == (9, 0) else "sm_{}{}".format(*self.capability)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def error(status: int, doing: str) -> DriverError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, ctypes.byref(text))
    return DriverError(f"CUDA error: {(text.value or b'unknown').decode()} (code {status}, from {doing})")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise error(status, function)


def _device_handle(device: int) -> ctypes.c_int:
    torch.cuda.init()
    handle = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(handle), device)
    return handle


@functools.cache
def device_info(device: int) -> DeviceInfo:
    properties = torch.cuda.get_device_properties(device)
    shared = ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(shared), _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, _device_handle(device))
    return DeviceInfo((properties.major, properties.minor), properties.multi_processor_count, shared.value)


@functools.cache
def primary_context(device: int) -> ctypes.c_void_p:
    """The context that torch uses on this device."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device_handle(device))
    return context


@contextlib.contextmanager
def using(device: int) -> Iterator[None]:
    """Makes the device's context current. A new thread has none, and another device's may be in place."""
    _call("cuCtxPushCurrent_v2", primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def load_function(cubin: bytes, name: str, device: int) -> ctypes.c_void_p:
    """Loads a kernel for the life of the process, and lets it use all of the device's shared memory."""
    module, function, static = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    with using(device):
        _call("cuModuleLoadData", ctypes.byref(module), cubin)
        _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        _call("cuFuncGetAttribute", ctypes.byref(static), _SHARED_SIZE_BYTES, function)
        dynamic = device_info(device).shared_bytes - static.value
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
    return function


@functools.lru_cache(maxsize=4096)  # a map is a pure function of these numbers, and torch reuses addresses
def tensor_map(
    device: int, address: int, element_bytes: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """Describes a batch of row-major matrices to Hopper's copy engine, which moves swizzled `box`-shaped tiles.

    `strides` are those of the matrices and of their rows. They and the address must be multiples of 16 bytes.
    """
    room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % _TENSOR_MAP_BYTES
    with using(device):
        _call(
            "cuTensorMapEncodeTiled",
            ctypes.c_void_p(aligned),
            _TENSOR_MAP_TYPES[element_bytes],
            3,  # rank
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * 3)(*reversed(shape)),
            (ctypes.c_uint64 * 2)(*(stride * element_bytes for stride in reversed(strides))),
            (ctypes.c_uint32 * 3)(*reversed(box), 1),
            (ctypes.c_uint32 * 3)(1, 1, 1),  # take every element
            0,  # no interleaving
            _SWIZZLES[box[1] * element_bytes],
            _L2_PROMOTION_128B,
            0,  # read zeros outside the matrix
        )
    return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)
