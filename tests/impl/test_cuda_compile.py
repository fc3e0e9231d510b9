"""Every kernel variant compiles to a cubin. No GPU is needed.

A module that launches kernels lists all of its variants in a function `kernel_variants()`.
"""

import importlib
import pkgutil
from pathlib import Path

import pytest

import impl

MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(impl.__path__, "impl.")]
LISTS = dict.fromkeys(module.kernel_variants for module in MODULES if hasattr(module, "kernel_variants"))
KERNELS = [kernel for variants in LISTS for kernel in variants()]
ONE_OF_EACH_SOURCE = {kernel.source: kernel for kernel in reversed(KERNELS)}  # for the quick run
CASES = [
    kernel if kernel is ONE_OF_EACH_SOURCE[kernel.source] else pytest.param(kernel, marks=pytest.mark.slow)
    for kernel in KERNELS
]


def test_every_source_file_is_listed():
    assert {kernel.source for kernel in KERNELS} == set(Path(impl.__file__).parent.rglob("*.cu"))


@pytest.mark.parametrize("kernel", CASES, ids=repr)
def test_compiles_to_a_cubin(kernel):
    for architecture in kernel.architectures:
        cubin = kernel.cubin(architecture)
        assert cubin.startswith(b"\x7fELF")
        assert f".text.{kernel.name}\0".encode() in cubin
