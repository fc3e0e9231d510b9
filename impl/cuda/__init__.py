"""Compiles CUDA sources with NVRTC at first use, and launches them on torch's current stream.

Importing this package needs neither a GPU nor NVRTC.
"""

from impl.cuda.compiler import CompileError
from impl.cuda.driver import DeviceInfo, DriverError, device_info
from impl.cuda.kernel import Kernel, Launch
from impl.cuda.memory import allocator
from impl.cuda.support import runs_kernels, warn_of_fallback

__all__ = [
    "CompileError",
    "DeviceInfo",
    "DriverError",
    "Kernel",
    "Launch",
    "allocator",
    "device_info",
    "runs_kernels",
    "warn_of_fallback",
]
