"""Machines that cannot run our kernels get the same values and one warning. We pretend to be them."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import impl
from impl.cuda import CompileError, Kernel, compiler, runs_kernels, support
from impl.semi_structured import eager, hardware, ops
from impl.semi_structured.format import FLOAT8
from impl.semi_structured.kernels import cpu, unpack

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")


def without_nvrtc():
    raise CompileError("impl's CUDA kernels need NVRTC")


MACHINES = {  # the reason that is given: what to replace
    "ROCm": (torch.version, "hip", "7.0"),
    "sm_61": (torch.cuda, "get_device_capability", lambda device=None: (6, 1)),
    "cannot compile for sm_990": (torch.cuda, "get_device_capability", lambda device=None: (99, 0)),
    "need NVRTC": (compiler, "_nvrtc", without_nvrtc),
}


@pytest.fixture
def caught(monkeypatch):
    """The warnings of a process that has not yet looked at its machine."""

    def forget():
        for cached in (
            runs_kernels,
            hardware._is_at_least,
            eager._layer,
            cpu.library,
            unpack.prepare,
        ):
            cached.cache_clear()
        ops._writing_product.cache_clear()

    forget()
    monkeypatch.setattr(support, "_warned_devices", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "impl")
        yield caught
    forget()


def whole_numbers(*shape, device, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def check_2_4_products(device):
    dense, x = impl.prune_2_4(whole_numbers(70, 36, device=device)), whole_numbers(5, 36, device=device)
    y = F.linear(x.requires_grad_(), impl.to_sparse_semi_structured(dense))
    assert torch.equal(y, x @ dense.t())
    assert torch.equal(torch.autograd.grad(y, x, y.sign())[0], y.sign() @ dense)
    one = torch.ones(1, device=device)
    weight = impl.to_sparse_semi_structured(dense.to(FLOAT8))
    assert torch.equal(impl.scaled_linear(x.detach().to(FLOAT8), weight, one, one, out_dtype=x.dtype), y)
    layer = nn.Linear(36, 70, bias=False, device=device, dtype=x.dtype)
    layer.weight.data = dense
    torch.testing.assert_close(impl.sparsify(layer, dtype=FLOAT8)(x), y)


@pytest.mark.parametrize("reason", MACHINES)
def test_the_reason_is_given_once(reason, caught, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(*MACHINES[reason])
    gpu = torch.device("cuda", 99)
    assert not any(hardware.has_product_kernel(gpu, dtype) for dtype in (torch.float16, FLOAT8, torch.int8))
    assert not runs_kernels(gpu)
    (warning,) = caught
    assert reason in str(warning.message)


def test_an_ampere_gpu_falls_back_only_for_float8(caught, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert hardware.has_product_kernel(torch.device("cuda", 99), torch.float16)
    assert not caught
    assert not hardware.has_product_kernel(torch.device("cuda", 99), FLOAT8)
    assert "float8 tensor cores need sm_89" in str(caught[0].message)


@pytest.mark.gpu
@pytest.mark.parametrize("reason", MACHINES)
def test_every_op_falls_back(reason, caught, monkeypatch):
    matrices = torch.eye(4, device="cuda").repeat(3, 1, 1).mul(2)
    monkeypatch.setattr(*MACHINES[reason])
    monkeypatch.setattr(Kernel, "bind", lambda *_, **__: pytest.fail("a kernel was launched"))
    check_2_4_products("cuda")
    for dtype in (torch.float32, torch.bfloat16):
        dense = whole_numbers(3, 4, 5, device="cuda", dtype=dtype).requires_grad_()
        for sparse in (matrices.to(dtype).to_sparse(), impl.to_sparse_csr(matrices.to(dtype))):
            wrapped = impl.traceable(sparse)
            product = impl.bmm(wrapped._replace(values=wrapped.values.requires_grad_()), dense)
            assert torch.equal(product, 2 * dense)
            to_values, to_dense = torch.autograd.grad(product.sum(), (wrapped.values, dense))
            assert torch.equal(to_values.flatten(), dense.sum(2).flatten())
            assert to_dense.unique().tolist() == [2]
    assert torch.equal(impl.to_sparse_bsc(matrices, 2).to_dense(), matrices)
    assert len(caught) == 1


def test_a_cpu_without_a_compiler(caught, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    check_2_4_products("cpu")
    (warning,) = caught
    assert "needs a C++ compiler" in str(warning.message)
