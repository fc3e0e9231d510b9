"""One variant of a CUDA kernel: compiled and loaded at its first launch."""

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from impl import compat
from impl.cuda import driver
from impl.cuda.compiler import compile_cubin

Dimensions = tuple[int, int, int]
Launch = Callable[..., None]

# CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count; padded for what follows it.
_LAUNCH_CONFIG = "@7IPPI12x"
_LAUNCH_ATTRIBUTE = struct.Struct("@i4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_NO_CLUSTER = (1, 1, 1)


class _ArgumentBlock(threading.local):
    """A launch's configuration and arguments, as the driver reads them. It is reused, so each thread has its own."""

    def __init__(self, parameters: list[str]) -> None:
        ends = [struct.calcsize(_LAUNCH_CONFIG + "".join(parameters[:count])) for count in range(len(parameters) + 1)]
        memory = ctypes.create_string_buffer(ends[-1])
        addresses = [ctypes.addressof(memory) + end - struct.calcsize(code) for end, code in zip(ends[1:], parameters)]
        context = ctypes.c_void_p()  # where the driver says which is current
        self.parts = memory, (ctypes.c_void_p * len(addresses))(*addresses), context, ctypes.byref(context)


class Kernel:
    """An `extern "C" __global__` function of a `.cu` file, under one set of preprocessor definitions.

    `parameters` gives the function's parameters in the codes of `struct`, one code each and no repeat counts:
    "P" a pointer (pass `tensor.data_ptr()`, or 0), "q" long long, "i" int, "f" float, "d" double, "128s" a struct
    of 128 bytes. `architectures` are those that the tests compile it for; a launch compiles it for its device.

    An `overlapping` kernel may start while the one before it in the stream is still running (Hopper and later).
    It must execute `griddepcontrol.wait` before it touches global memory.
    """

    def __init__(
        self,
        source: Path,
        name: str,
        parameters: str,
        defines: Mapping[str, object] | None = None,
        *,
        architectures: Sequence[str] = ("sm_80", "sm_90a"),
        overlapping: bool = False,
    ) -> None:
        self.source = source
        self.name = name
        self.parameters = re.findall(r"\d+s|[A-Za-z?]", parameters)
        if "".join(self.parameters) != parameters.replace(" ", ""):
            raise ValueError(f"parameters takes one struct code for each parameter of {name}, got {parameters!r}")
        self.defines = dict(defines or {})
        self.architectures = tuple(architectures)
        self.overlapping = overlapping
        self._functions: dict[int, ctypes.c_void_p] = {}
        self._block = _ArgumentBlock(self.parameters)
        self._bound = functools.lru_cache(maxsize=256)(self.bind)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.defines.items())})"

    def cubin(self, architecture: str) -> bytes:
        return compile_cubin(self.source, architecture, self.defines)

    def launch(
        self,
        device: int,
        grid: Dimensions,
        block: Dimensions,
        *arguments: object,
        shared: int = 0,
        cluster: Dimensions = _NO_CLUSTER,
    ) -> None:
        """Queues the kernel on torch's current stream of the device with this index. It never synchronizes."""
        self._bound(device, grid, block, shared, cluster)(*arguments)

    def bind(
        self, device: int, grid: Dimensions, block: Dimensions, shared: int = 0, cluster: Dimensions = _NO_CLUSTER
    ) -> Launch:
        """`launch` as a function of the kernel's arguments alone, with all that can be done ahead done."""
        info = driver.device_info(device)
        if device not in self._functions:
            self._functions[device] = driver.load_function(self.cubin(info.architecture), self.name, device)
        function, argument_block = self._functions[device], self._block

        layout = struct.Struct(_LAUNCH_CONFIG + "".join(self.parameters))
        pack, sizes = layout.pack_into, (0, *grid, *block, shared)  # from offset 0
        attributes, count, _ = _launch_attributes(self.overlapping and info.capability >= (9, 0), cluster)
        context, current_stream = driver.primary_context(device).value, compat.cuda_current_raw_stream
        get_context, launch_kernel = driver.library().cuCtxGetCurrent, driver.library().cuLaunchKernelEx

        def launch(*arguments: object) -> None:
            memory, pointers, current, current_address = argument_block.parts
            pack(memory, *sizes, current_stream(device), attributes, count, *arguments)
            get_context(current_address)
            if current.value == context:
                status = launch_kernel(memory, function, pointers, None)
            else:
                with driver.using(device):
                    status = launch_kernel(memory, function, pointers, None)
            if status:
                raise driver.error(status, f"launching {self!r} on grid {grid}, block {block}")

        return launch


@functools.cache
def _launch_attributes(overlapping: bool, cluster: Dimensions) -> tuple[int, int, object]:
    """The address and length of an array of CUlaunchAttribute, and the array itself to keep it alive."""
    attributes = [_LAUNCH_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] if overlapping else []
    if cluster != _NO_CLUSTER:
        attributes.append(_LAUNCH_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster))
    array = ctypes.create_string_buffer(b"".join(attributes))
    return ctypes.addressof(array), len(attributes), array
