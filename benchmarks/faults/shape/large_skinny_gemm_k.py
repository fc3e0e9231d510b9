"""Matrix-vector product, 256 columns to a warp. The last stage of `broken` adds only 16 warps, so K between
4096 and the permitted 8192 loses the rest."""

import torch
from torch import Tensor

SOURCE = "vllm-project/vllm#40827"


def _kernel(weight, x, rows_per_block, bug):
    M, K = weight.shape
    assert x.shape == (1, K) and x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    assert K % 8 == 0 and K <= 8192 and rows_per_block in (2, 4, 8, 16) and M % rows_per_block == 0
    warps = [weight[:, i : i + 256].float() @ x[0, i : i + 256].float() for i in range(0, K, 256)]
    return sum(warps[:16] if bug else warps, torch.zeros(M)).to(x.dtype)[None]


@torch.library.custom_op("r_large_skinny_gemm_k::broken", mutates_args=())
def broken(weight: Tensor, x: Tensor, rows_per_block: int) -> Tensor:
    return _kernel(weight, x, rows_per_block, bug=True)


@torch.library.custom_op("r_large_skinny_gemm_k::fixed", mutates_args=())
def fixed(weight: Tensor, x: Tensor, rows_per_block: int) -> Tensor:
    return _kernel(weight, x, rows_per_block, bug=False)


@broken.register_fake
@fixed.register_fake
def _(weight, x, rows_per_block):
    return x.new_empty(1, weight.shape[0])


def reference(weight, x, rows_per_block):
    return x @ weight.t()


def example():
    return torch.randn(128, 1024).half(), torch.randn(1, 1024).half(), 4


def prove(op):
    args = torch.randn(8, 5120).half(), torch.randn(1, 5120).half(), 4
    torch.testing.assert_close(op(*args), reference(*args), atol=0.1, rtol=1e-2)
