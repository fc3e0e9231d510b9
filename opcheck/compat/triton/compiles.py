"""Watching Triton's compiler, and putting off what it is asked for."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

from filelock import FileLock

# Prices are about the seconds that a cold build takes on a server.
KERNEL_PRICE = 0.2
CODE_PER_SECOND = 100_000  # characters of PTX; past that, the time grows with the square


@dataclass
class TritonBuild:
    """One compilation. A tile is counted in elements for each thread."""

    before_lowering: Callable[[int], None]  # gets the tile before the slow part, which a kernel in the cache skips
    tile: int = 0
    length: int = 0  # of the code
    kernel: Any = None  # which each launch of it returns

    @property
    def price(self) -> float:
        size = self.length / CODE_PER_SECOND
        return KERNEL_PRICE + size + size**2 / 2


@dataclass(frozen=True)
class Compilation:
    """One call of Triton's compiler. It needs no GPU, so a fork may run it."""

    compile: functools.partial[Any]
    source: Any
    warps: int

    @property
    def key(self) -> str:
        return f"{self.source.hash()} {self.warps}"

    def run(self, build: TritonBuild) -> Any:
        """The kernel. `build` is filled in."""
        make_ir = self.source.make_ir

        def make_and_show(*args: Any) -> Any:
            module = make_ir(*args)
            build.before_lowering(self.tile_of(str(module)))
            return module

        with self._turn(), mock.patch.object(self.source, "make_ir", make_and_show), ThreadPoolExecutor(1) as thread:
            thread.submit(_build_launcher, self.source)  # an error shows again at the launch
            kernel = build.kernel = self.compile()
        code = kernel.asm.get("ptx") or kernel.asm.get("amdgcn") or ""
        build.tile, build.length = self.tile_of(kernel.asm.get("ttir", "")), len(code)
        if re.search(r"[.:]tf32", code):  # sm_100 says kind::tf32
            _tf32_kernels.add(self.key)
        return kernel

    def _turn(self) -> FileLock:
        """Several workers often need a kernel at once. One builds it, and the others then find it in the cache."""
        name = hashlib.sha256(f"{self.key} {self.compile.args[1:]}".encode()).hexdigest()
        return FileLock(sys.modules["triton.runtime.cache"].FileCacheManager(name).lock_path)

    def tile_of(self, code: str) -> int:
        shapes = set(re.findall(r"tensor<([\dx]+)x", code))
        return max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=0) // (32 * self.warps)


TritonWatcher = Callable[[str], contextlib.AbstractContextManager[TritonBuild]]
_triton_watchers: list[TritonWatcher] = []
_postponed: list[list[Compilation]] = []
_tf32_kernels: set[str] = set()


@contextlib.contextmanager
def around_triton_compiles(watcher: TritonWatcher) -> Iterator[None]:
    """Run each compilation of a jitted kernel inside `watcher(key)`, and fill in what that yields."""
    module = sys.modules.get("triton.compiler")
    if module is not None and not hasattr(module.compile, "watched"):
        # A kernel keeps the function that it first finds here, so this one stays for good.
        module.compile = functools.partial(_compile_watched, module.compile)  # type: ignore[attr-defined]
        module.compile.watched = True
    _triton_watchers.append(watcher)
    try:
        yield
    finally:
        _triton_watchers.remove(watcher)


def _compile_watched(
    compile: Callable[..., Any], source: Any, target: Any = None, options: Any = None, **more: Any
) -> Any:
    if not _triton_watchers or not hasattr(source, "hash"):
        return compile(source, target, options, **more)
    warps = (options or {}).get("num_warps") or 4
    compilation = Compilation(functools.partial(compile, source, target, options, **more), source, warps)
    if _postponed:
        _postponed[-1].append(compilation)
        raise _Postponed
    with watched(compilation.key) as build:
        return compilation.run(build)


def watched(key: str) -> contextlib.AbstractContextManager[TritonBuild]:
    return _triton_watchers[-1](key)


def _build_launcher(source: Any) -> None:
    """Triton 3.6 compiles C for each signature, which takes as long as a small kernel. This fills its cache on disk."""
    sys.modules["triton.runtime.driver"].driver.active.launcher_cls(source, mock.NonCallableMock(tensordesc_meta=None))


def has_built_a_tf32_kernel() -> bool:
    """In this process, under a watcher. A kernel that came from the cache on disk counts too."""
    return bool(_tf32_kernels)


class _Postponed(BaseException):
    """It ends a launch before anything is compiled, and passes through the launcher's own handlers."""


@contextlib.contextmanager
def postponing_compilations(compilations: list[Compilation]) -> Iterator[None]:
    """Under a watcher, the block ends at its first compilation, which is added to the list and not run."""
    _postponed.append(compilations)
    try:
        with contextlib.suppress(_Postponed):
            yield
    finally:
        _postponed.pop()
