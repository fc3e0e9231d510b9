"""The NVRTC runtime: its cache, its errors and its launches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from impl.cuda import CompileError, DriverError, Kernel, cache, compiler

SOURCE = """
#include "step.cuh"
extern "C" __global__ void ramp(int count, float* out, float scale, long long start) {
  if (threadIdx.x < count) out[threadIdx.x] += scale * (start + STEP * threadIdx.x) + EXTRA;
}
"""


@pytest.fixture
def ramp(tmp_path, monkeypatch):
    monkeypatch.setenv("IMPL_KERNEL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "ramp.cu").write_text(SOURCE)
    (tmp_path / "step.cuh").write_text("#define STEP 2\n")
    return Kernel(tmp_path / "ramp.cu", "ramp", "iPfq", {"EXTRA": 0})


@pytest.fixture
def compilations(monkeypatch):
    calls, run = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *arguments: calls.append(arguments) or run(*arguments))
    return calls


def test_second_use_reads_the_cache(ramp, compilations):
    assert ramp.cubin("sm_80") == ramp.cubin("sm_80")
    assert len(compilations) == 1


def test_each_input_is_part_of_the_key(ramp, compilations, monkeypatch):
    ramp.cubin("sm_80")
    ramp.cubin("sm_90a")
    Kernel(ramp.source, "ramp", "iPfq", {"EXTRA": 1}).cubin("sm_80")
    ramp.source.with_name("step.cuh").write_text("#define STEP 3\n")
    ramp.cubin("sm_80")
    ramp.source.write_text(SOURCE + "\n")
    ramp.cubin("sm_80")
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    ramp.cubin("sm_80")
    assert len(compilations) == 6


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:200], lambda entry: b"?" + entry[1:]])
def test_damaged_entry_is_replaced(ramp, compilations, damage):
    cubin = ramp.cubin("sm_80")
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert ramp.cubin("sm_80") == ramp.cubin("sm_80") == cubin
    assert len(compilations) == 2


def test_unwritable_cache_only_costs_time(ramp, monkeypatch):
    monkeypatch.setenv("IMPL_KERNEL_CACHE", str(ramp.source / "below-a-file"))
    assert ramp.cubin("sm_80").startswith(b"\x7fELF")


def test_concurrent_writers_never_show_half_an_entry(ramp):
    def write_then_read(fill):
        cache.store("key", bytes([fill]) * 500_000)
        return cache.load("key")

    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(write_then_read, range(32)))
    assert all(entry == entry[:1] * 500_000 for entry in seen)
    assert [entry.name for entry in cache.directory().iterdir()] == ["key"]


def test_compile_error_carries_the_log(ramp):
    with pytest.raises(CompileError, match='identifier "EXTRA" is undefined'):
        Kernel(ramp.source, "ramp", "iPfq").cubin("sm_80")


def test_virtual_architecture_is_refused(ramp):
    with pytest.raises(CompileError, match="real architecture"):
        ramp.cubin("compute_80")


def test_repeat_counts_are_refused(ramp):
    with pytest.raises(ValueError, match="one struct code for each parameter"):
        Kernel(ramp.source, "ramp", "3P")


def add_ramp(kernel, out):
    kernel.launch(out.device.index, (1, 1, 1), (32, 1, 1), len(out), out.data_ptr(), 0.5, 10)


@pytest.mark.gpu
def test_launch_from_a_thread_without_a_context(ramp):
    out = torch.zeros(3, device="cuda")
    thread = threading.Thread(target=add_ramp, args=(ramp, out))
    thread.start()
    thread.join()
    assert out.tolist() == [5, 6, 7]


@pytest.mark.gpu
def isolated_first_launch_can_be_captured(ramp):
    """test_isolated.py runs this."""
    out, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_ramp(ramp, out)
    assert out.tolist() == [0, 0, 0]
    graph.replay()
    graph.replay()
    assert out.tolist() == [10, 12, 14]


@pytest.mark.gpu
def test_refused_launch_names_the_kernel(ramp):
    with pytest.raises(DriverError, match=r"launching ramp\(EXTRA=0\)"):
        ramp.launch(0, (1, 1, 1), (4096, 1, 1), 0, 0, 0.0, 0)
